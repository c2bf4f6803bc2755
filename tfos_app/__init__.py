"""Train Keras 3 models on the Spark cluster that holds the data.

The names in `__all__` and the package `compat` are the public interface. Every other submodule is
private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfos_app.errors import JobFailed, LaunchError, RootCause, SpecError, StorageError, TfosError
from tfos_app.spec import Cluster, Hosts, Local, Slurm, Spark, TensorFlowOnSpark, Timeouts

if TYPE_CHECKING:
    from tfos_app.api.fitting import fit
    from tfos_app.api.publishing import publish
    from tfos_app.api.result import FitResult
    from tfos_app.api.running import RunResult, plan, run
    from tfos_app.api.slurm_resolver import SlurmClusterResolver
    from tfos_app.api.syncing import SyncResult, sync
    from tfos_app.estimator.estimator import Estimator
    from tfos_app.estimator.model import Model
    from tfos_app.inference.evaluating import evaluate
    from tfos_app.inference.loading import load_model
    from tfos_app.inference.predicting import predict
    from tfos_app.node.context import Context
    from tfos_app.servers.client import connect
    from tfos_app.slurm.tf_config import tf_config_from_slurm
    from tfos_app.summaries.writer import SummaryWriter
    from tfos_app.tfrecords.reading import read_tfrecords
    from tfos_app.tfrecords.registration import register_tfrecords
    from tfos_app.tfrecords.writing import write_tfrecords

__all__ = [
    "Cluster",
    "Context",
    "Estimator",
    "FitResult",
    "Hosts",
    "JobFailed",
    "LaunchError",
    "Local",
    "Model",
    "RootCause",
    "RunResult",
    "Slurm",
    "SlurmClusterResolver",
    "Spark",
    "SpecError",
    "StorageError",
    "SummaryWriter",
    "SyncResult",
    "TensorFlowOnSpark",
    "TfosError",
    "Timeouts",
    "connect",
    "evaluate",
    "fit",
    "load_model",
    "plan",
    "predict",
    "publish",
    "read_tfrecords",
    "register_tfrecords",
    "run",
    "sync",
    "tf_config_from_slurm",
    "write_tfrecords",
]

# Imported on first use, so that `import tfos_app` loads only the standard library.
_HOMES = {
    "Context": "node.context",
    "Estimator": "estimator.estimator",
    "FitResult": "api.result",
    "Model": "estimator.model",
    "RunResult": "api.running",
    "SlurmClusterResolver": "api.slurm_resolver",
    "SummaryWriter": "summaries.writer",
    "SyncResult": "api.syncing",
    "connect": "servers.client",
    "evaluate": "inference.evaluating",
    "fit": "api.fitting",
    "load_model": "inference.loading",
    "plan": "api.running",
    "predict": "inference.predicting",
    "publish": "api.publishing",
    "read_tfrecords": "tfrecords.reading",
    "register_tfrecords": "tfrecords.registration",
    "run": "api.running",
    "sync": "api.syncing",
    "tf_config_from_slurm": "slurm.tf_config",
    "write_tfrecords": "tfrecords.writing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfos_app' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfos_app.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)

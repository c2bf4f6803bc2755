"""Train Keras 3 models on the Spark cluster that holds the data.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfos_app.errors import JobFailed, LaunchError, RootCause, SpecError, StorageError, TfosError
from tfos_app.spec import Cluster, Hosts, Local, Slurm, Spark, Timeouts

if TYPE_CHECKING:
    from tfos_app.api.fitting import fit
    from tfos_app.api.publishing import publish
    from tfos_app.api.result import FitResult
    from tfos_app.api.running import RunResult, plan, run
    from tfos_app.api.slurm_resolver import SlurmClusterResolver
    from tfos_app.api.syncing import sync
    from tfos_app.inference import evaluate, load_model, predict
    from tfos_app.node.context import Context
    from tfos_app.servers.client import connect
    from tfos_app.slurm.tf_config import tf_config_from_slurm
    from tfos_app.summaries.writer import SummaryWriter
    from tfos_app.tfrecords import read_tfrecords, write_tfrecords

__all__ = [
    "Cluster",
    "Context",
    "FitResult",
    "Hosts",
    "JobFailed",
    "LaunchError",
    "Local",
    "RootCause",
    "RunResult",
    "Slurm",
    "SlurmClusterResolver",
    "Spark",
    "SpecError",
    "StorageError",
    "SummaryWriter",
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
    "run",
    "sync",
    "tf_config_from_slurm",
    "write_tfrecords",
]

# Imported on first use, so that `import tfos_app` loads only the standard library.
_HOMES = {
    "Context": "node.context",
    "FitResult": "api.result",
    "RunResult": "api.running",
    "SlurmClusterResolver": "api.slurm_resolver",
    "SummaryWriter": "summaries.writer",
    "connect": "servers.client",
    "evaluate": "inference",
    "fit": "api.fitting",
    "load_model": "inference",
    "plan": "api.running",
    "predict": "inference",
    "publish": "api.publishing",
    "read_tfrecords": "tfrecords",
    "run": "api.running",
    "sync": "api.syncing",
    "tf_config_from_slurm": "slurm.tf_config",
    "write_tfrecords": "tfrecords",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfos_app' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfos_app.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)

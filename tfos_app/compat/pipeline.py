"""Spark ML stages around a program of TensorFlowOnSpark's kind, and the SavedModel it exports.

Each Param also has its class here, such as `HasBatchSize`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from pyspark import ml
from pyspark.sql import DataFrame

from tfos_app import storage
from tfos_app.compat import TFCluster
from tfos_app.compat._params import (
    HasBatchSize,
    HasClusterSize,
    HasEpochs,
    HasExportDir,
    HasGraceSecs,
    HasInputMapping,
    HasInputMode,
    HasMasterNode,
    HasModelDir,
    HasNumPS,
    HasOutputMapping,
    HasProtocol,
    HasReaders,
    HasSignatureDefKey,
    HasSteps,
    HasTagSet,
    HasTensorboard,
    HasTFRecordDir,
    TFParams,
)
from tfos_app.errors import SpecError
from tfos_app.spark import session
from tfos_app.spark.frames import check_columns, exact_column
from tfos_app.spark.internals import under_settings

__all__ = ["Namespace", "TFEstimator", "TFModel", "TFParams"]


class Namespace:
    """A program's arguments.

    Args:
        d: A dict or an object, whose entries become attributes, or a list, which becomes `argv`.

    Attributes:
        argv: That list, or None.

    Raises:
        SpecError: `d` is none of those.
    """

    argv: list[str] | None = None

    def __init__(self, d: Any) -> None:
        if isinstance(d, list):
            self.argv = d
        elif isinstance(d, Mapping) or hasattr(d, "__dict__"):
            vars(self).update(d if isinstance(d, Mapping) else vars(d))
        else:
            raise SpecError(f"tf_args must be a dict, a list or argparse's result; got {d!r}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.argv or vars(self))

    def __repr__(self) -> str:
        pairs = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(self).items()))
        return repr(self.argv) if self.argv else f"Namespace({pairs})"

    def __eq__(self, other: object) -> bool:
        return self.argv == other if self.argv else vars(self) == getattr(other, "__dict__", None)


class _Stage(TFParams, HasInputMapping, HasBatchSize, HasModelDir, HasExportDir):
    def __init__(self, tf_args: Any) -> None:
        super().__init__()
        self.args = Namespace(tf_args)
        """`tf_args`, as a `Namespace`."""
        self._setDefault(input_mapping={}, batch_size=100, model_dir=None, export_dir=None)

    def _input_columns(self, dataset: DataFrame) -> list[str]:
        if not (columns := sorted(self.getInputMapping())):
            raise SpecError("call setInputMapping with a dict from columns to input tensors")
        check_columns(dataset, columns)
        return columns


class TFModel(_Stage, HasOutputMapping, HasSignatureDefKey, HasTagSet, ml.Model):
    """Applies a SavedModel. The result has the mapped outputs, and no other column.

    Args:
        tf_args: As for `Namespace`.

    Raises:
        SpecError: From `transform`, if `export_dir` or a mapping is missing or does not fit.
    """

    def __init__(self, tf_args: Any) -> None:
        super().__init__(tf_args)
        self._setDefault(output_mapping={}, signature_def_key=None, tag_set=None)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        from tfos_app.api.predict import add_predictions
        from tfos_app.models.devices import off_gpu
        from tfos_app.models.saving.loading import Loading, output_keys
        from tfos_app.models.scoring import Request

        if not self.getExportDir():
            raise SpecError("call setExportDir with the folder of a SavedModel")
        columns, mapping = self._input_columns(dataset), self.getOutputMapping()
        signature = self.getSignatureDefKey() or "serving_default"
        # As for TensorFlow, and so for the export, a path with no scheme is local.
        uri = session.for_spark(storage.resolve(self.getExportDir()))
        packed = Loading(signature=signature).pack(uri)
        keys = off_gpu(lambda: output_keys(packed.shared(), signature))
        if not mapping or mapping.keys() - keys:
            raise SpecError(f"call setOutputMapping with a dict from some of {keys} to columns")
        plain = dataset.select([exact_column(dataset, name) for name in columns])
        plain = plain.toDF(*(f"c{n}" for n in range(len(columns))))
        x = {self.getInputMapping()[name]: f"c{n}" for n, name in enumerate(columns)}
        finish = partial(_mapped_outputs, keys, list(mapping))
        scored = add_predictions(
            packed, plain, Request(x, batch_size=self.getBatchSize()), "out", finish=finish
        )
        return scored.select([scored["out"][key].alias(mapping[key]) for key in sorted(mapping)])


def _mapped_outputs(keys: list[str], wanted: list[str], outputs: Any) -> dict[str, Any]:
    arrays = outputs if keys[1:] else {keys[0]: outputs}
    return {
        k: arrays[k].astype(float) if arrays[k].dtype.kind == "f" else arrays[k] for k in wanted
    }


class TFEstimator(
    _Stage,
    HasClusterSize,
    HasNumPS,
    HasInputMode,
    HasMasterNode,
    HasProtocol,
    HasGraceSecs,
    HasTensorboard,
    HasTFRecordDir,
    HasEpochs,
    HasReaders,
    HasSteps,
    ml.Estimator[TFModel],
):
    """Feeds a program the mapped columns, in the order of their names, and gives a `TFModel`.

    Args:
        train_fn: The `map_fun` of `TFCluster.run`. It should export to `export_dir`.
        tf_args: As for `Namespace`.
        export_fn: Must be None, as it needs TensorFlow 1.

    Raises:
        SpecError: From `fit`, without `input_mapping`. `fit` also raises what `TFCluster` does.
    """

    def __init__(
        self, train_fn: Callable[[Any, Any], Any], tf_args: Any, export_fn: Any = None
    ) -> None:
        super().__init__(tf_args)
        self.train_fn, self.export_fn = train_fn, export_fn
        self._setDefault(cluster_size=1, num_ps=0, driver_ps_nodes=False, master_node="chief")
        self._setDefault(input_mode=TFCluster.InputMode.SPARK, protocol="grpc", grace_secs=30)
        self._setDefault(tensorboard=False, tfrecord_dir=None, epochs=1, readers=1, steps=1000)

    def _fit(self, dataset: DataFrame) -> TFModel:
        if self.export_fn is not None:
            raise SpecError("export_fn needs TensorFlow 1. Call compat.export_saved_model instead.")
        if self.getInputMode() != TFCluster.InputMode.SPARK:
            raise SpecError("TFEstimator always feeds from Spark. Leave the input mode as it is.")
        args, columns = self.merge_args_params(), self._input_columns(dataset)
        # This may run the query's shuffles, so no node should hold a slot yet.
        with under_settings(dataset.sparkSession):
            rows = dataset.select([exact_column(dataset, n) for n in columns]).rdd
        cluster = TFCluster.run(
            dataset.sparkSession.sparkContext,
            self.train_fn,
            args.argv or args,
            args.cluster_size,
            args.num_ps,
            tensorboard=args.tensorboard,
            input_mode=TFCluster.InputMode.SPARK,
            log_dir=args.model_dir,
            driver_ps_nodes=args.driver_ps_nodes,
            master_node=args.master_node,
        )
        with under_settings(dataset.sparkSession):
            cluster.train(rows, args.epochs)
        cluster.shutdown()
        return self._copyValues(TFModel(self.args))

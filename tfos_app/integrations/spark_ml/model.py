"""`Model`: a Keras model as a Spark ML transformer."""

import uuid
from collections.abc import Mapping
from typing import Any

from pyspark import ml
from pyspark.ml.functions import array_to_vector
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import DataType, StructType

from tfos_app.api.predict import add_predictions
from tfos_app.errors import SpecError
from tfos_app.integrations.spark_ml.params import ModelParams
from tfos_app.integrations.spark_ml.saving import Contents, StageReader, StageWriter
from tfos_app.integrations.spark_ml.tasks import Meaning
from tfos_app.models.devices import off_gpu
from tfos_app.models.saving.loading import Loading, PackedModel, registered_objects
from tfos_app.models.scoring import Request
from tfos_app.models.table_model import loaded

_COLUMN_PARAMS = ("rawPredictionCol", "probabilityCol", "predictionCol")


class Model(ml.Model, ModelParams, MLReadable["Model"], MLWritable):
    """A trained model as a Spark ML transformer. It holds its own copy of the model.

    Args:
        model: A Keras model, or a URI as for `load_model`.
        custom_objects: Your own layers, losses and functions, by name.
        safe_mode: False lets code that is stored in the model run: a `Lambda` layer, or the
            `preprocess` of a model that another process trained.
        signature: For a SavedModel, the signature to call.
        **params: Its Params, by name. `explainParams()` lists them.

    Attributes:
        history: That of the fit that made it, or empty.
        run_dir: That fit's run folder, or None.
    """

    # Spark saves this as the place to import the class from.
    __module__ = "tfos_app"

    def __init__(
        self,
        model: Any,
        *,
        custom_objects: Mapping[str, Any] | None = None,
        safe_mode: bool = True,
        signature: str | None = None,
        **params: Any,
    ) -> None:
        super().__init__()
        is_packed = isinstance(model, PackedModel)
        loading = Loading(custom_objects, safe_mode, signature)
        self._packed: PackedModel = model if is_packed else loading.pack(model)
        self.history: dict[str, list[Any]] = {}
        self.run_dir: str | None = None
        self.setParams(**params)

    def load_model(self) -> Any:
        """Returns the Keras model, or a `TableModel` if it prepares its columns."""
        return loaded(self._packed)

    def write(self) -> StageWriter:
        """Returns the writer behind `save`."""
        packed = self._packed
        facts = {
            "history": self.history,
            "run_dir": self.run_dir,
            "trusted": packed.trusted or bool(packed.builder),
            "signature": packed.signature,
        }
        return StageWriter(self, Contents(facts, packed.objects_in_use(), packed.file))

    @classmethod
    def read(cls) -> StageReader:
        """Returns the reader behind `load`."""

        def make(contents: Contents) -> Model:
            facts = contents.facts
            file, trusted, signature = contents.model or b"", facts["trusted"], facts["signature"]
            model = cls(
                PackedModel.from_file(
                    file,
                    registered_objects() | dict(contents.objects),
                    trusted,
                    signature=signature,
                )
            )
            model.history, model.run_dir = facts["history"], facts["run_dir"]
            return model

        return StageReader("Model", make)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        packed, task, hidden = self._packed, self.getTask(), f"_{uuid.uuid4().hex}"
        meaning = off_gpu(lambda: Meaning.of(packed.shared(), task))
        is_named = self.isSet("inputCols") or self.isSet("featuresCol") or not packed.inputs.x
        size = self.getPredictBatchSize() if self.isSet("predictBatchSize") else None
        request = Request(self._inputs() if is_named else None, batch_size=size)
        scored = add_predictions(packed, dataset, request, hidden, finish=meaning)
        outputs = scored.schema[hidden].dataType
        assert isinstance(outputs, StructType)
        for key in (key for key in _COLUMN_PARAMS if key in outputs.names):
            # As in Spark's own models, an empty name leaves the column out.
            if (name := self.getOrDefault(key)).lower() in map(str.lower, scored.columns):
                raise SpecError(f"the data already has a column {name!r}. Set another {key}.")
            if name:
                column = _for_spark_ml(scored[hidden][key], outputs[key].dataType)
                scored = scored.withColumn(name, column)
        return scored.drop(hidden)


def _for_spark_ml(column: Column, kind: DataType) -> Column:
    if kind.simpleString() not in ("array<float>", "array<double>"):
        return column
    return functions.when(column.isNotNull(), array_to_vector(column))

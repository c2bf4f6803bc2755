"""A saved model applied to batches, for `predict` and `evaluate`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_app.errors import SpecError
from tfos_app.feed.columns import Array, Batch, from_function
from tfos_app.training.inputs import Inputs, tensors
from tfos_app.training.packed_model import PackedModel
from tfos_app.training.recipe import BatchFunction, Roles
from tfos_app.training.state import ModelState, values_of

Tally = tuple[Batch, list[Array]]
"""One row of a part of the data, and the values of the metric variables over that part."""


@dataclass(frozen=True)
class Scorer:
    packed: PackedModel
    roles: Roles
    preprocess: BatchFunction | None
    batch_size: int

    @property
    def model(self) -> Any:
        return self.packed.shared()

    def predict(self, batch: Batch) -> Any:
        """The model's outputs, as arrays in its own structure."""
        model, inputs = self.model, Inputs(self.model, self.roles)
        parts = [model.predict_on_batch(inputs.features(part)) for part in self._parts(batch)]
        outputs = keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)
        rows = len(next(iter(batch.values())))
        for output in keras.tree.flatten(outputs):
            if len(output) != rows:
                raise SpecError(f"the model returned {len(output)} results for {rows} rows")
        return outputs

    def tally(self, batches: Iterable[Batch]) -> Iterator[Tally]:
        model, inputs, first = self.model, Inputs(self.model, self.roles), None
        step = tf.function(model.test_step, reduce_retracing=True)
        model.reset_metrics()
        for batch in batches:
            first = first or {name: array[:1].copy() for name, array in batch.items()}
            for part in self._parts(batch):
                step(inputs(part))
        if first:
            yield first, values_of(ModelState(model).metrics)

    def combine(self, tallies: Sequence[Tally]) -> dict[str, Any]:
        # Keras builds its metrics at the first batch.
        next(self.tally([tallies[0][0]]))
        return ModelState(self.model).merged_results([values for _, values in tallies])

    def _parts(self, batch: Batch) -> Iterator[dict[str, Any]]:
        for start in range(0, len(next(iter(batch.values()))), self.batch_size):
            part = {name: array[start : start + self.batch_size] for name, array in batch.items()}
            if self.preprocess:
                rows = len(next(iter(part.values())))
                part = from_function(
                    "preprocess", _preprocessed(self.preprocess, part), rows, self.roles.columns
                )
            yield tensors(part)


def _preprocessed(preprocess: BatchFunction, batch: Batch) -> object:
    try:
        return preprocess(batch)
    except KeyError as error:
        raise SpecError(
            f"preprocess looked up {error}, and the batch has {list(batch)}. A column with a "
            "null, ragged arrays or a type that cannot be fed is not given to it."
        ) from error

"""What a ps sends for an embedding."""

import keras
import numpy as np
import pytest

from tfos_app.training import anatomy, ps_placement
from tfos_app.training.inputs import Inputs
from tfos_app.training.recipe import ColumnUses


class Peeking(keras.layers.Layer):
    """Reads a table behind its layer's back, as a sampled softmax does."""

    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, values):
        return values + keras.ops.take(self.embedding.embeddings, [3], axis=0)


def values_sent_back(rows, optimizer, peeks=False):
    ids, embedding = keras.Input((), dtype="int32"), keras.layers.Embedding(rows, 4)
    hidden = embedding(ids) + embedding(ids // 2)
    model = keras.Model(ids, keras.layers.Dense(1)(Peeking(embedding)(hidden) if peeks else hidden))
    model.compile(optimizer, "mse")
    sample = {"x": np.ones(1, int), "y": np.ones(1)}
    (update,) = anatomy.examine(model, Inputs(model, ColumnUses("x", "y")), sample).updates
    assert len(update.sparse) == 1
    return sum(np.prod(variable.shape) for variable in ps_placement.returned(update))


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adagrad"])
def test_an_update_returns_no_table(optimizer):
    assert values_sent_back(10, optimizer) == values_sent_back(10_000, optimizer) < 10


def test_a_table_that_other_code_reads_comes_back_whole():
    assert values_sent_back(100, "sgd", peeks=True) > 400

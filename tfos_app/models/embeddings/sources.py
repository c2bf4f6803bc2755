"""Where a table's values come from, a few rows or a block at a time."""

import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_app.data.columns import Array
from tfos_app.models import tf_internals
from tfos_app.models.embeddings.ids import KEY_COLUMNS, found_rows, ids_in
from tfos_app.models.keras_internals import hook, require_effect

_BLOCK_VALUES = 1 << 20
_GROUP = 4
"""The values in one draw of the generator. A slice starts at a multiple of this."""
# By how much each operation's counter moves for a group. The last reserves draws to reject.
_COUNTER_STEPS = {
    "stateless_random_uniform_v2": 1,
    "stateless_random_normal_v2": 1,
    "stateless_truncated_normal_v2": 256,
}
_SLICE: ContextVar[tuple[int, int] | None] = ContextVar("slice", default=None)
_hooking = threading.Lock()
_DRAWING = (
    keras.initializers.RandomUniform,
    keras.initializers.RandomNormal,
    keras.initializers.TruncatedNormal,
    keras.initializers.VarianceScaling,
)
_CONSTANT = (keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant)


def block_rows(width: int) -> int:
    return _GROUP * max(1, _BLOCK_VALUES // width // _GROUP)


def allocated(shape: tuple[int, int], folder: Path | None = None) -> Array:
    """Zeros. With a `folder`, they are mapped from a file in it that has no name."""
    if folder is None or not shape[0]:
        return np.zeros(shape, np.float32)
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, np.float32, "w+", shape=shape)


class Source(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """Of `whole`."""

    @abstractmethod
    def take(self, ids: Array, seed: int | None = None) -> Array:
        """In a dynamic table, an unknown id gets zeros, or with a `seed` its first values."""

    @abstractmethod
    def blocks(self) -> Iterator[Array]:
        """Consecutive rows of `whole`."""

    def whole(
        self, folder: Path | None = None, on_block: Callable[[], None] | None = None
    ) -> Array:
        result, done = allocated(self.shape, folder), 0
        for block in self.blocks():
            result[done : (done := done + len(block))] = block
            if on_block:
                on_block()
        return result


@dataclass(frozen=True, eq=False)
class Matrix(Source):
    values: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    def take(self, ids: Array, seed: int | None = None) -> Array:
        return np.asarray(self.values[ids])

    def blocks(self) -> Iterator[Array]:
        stride = block_rows(self.shape[1])
        return (self.values[n : n + stride] for n in range(0, len(self.values), stride))


class KeyedMatrix(Matrix):
    """A dynamic table's. It is searched where it lies, so a mapped one needs no index in memory."""

    def take(self, ids: Array, seed: int | None = None) -> Array:
        keys, count = np.asarray(self.values[:, -KEY_COLUMNS:]), len(self.values)
        places = np.zeros(len(ids), np.int64)
        while count > 1:
            count -= (half := count // 2)
            places += half * (ids_in(keys[places + half]) <= ids)
        places[ids_in(keys[places]) != ids if count else slice(None)] = -1
        return found_rows(self.values[:, :-KEY_COLUMNS], places, ids, seed)


class Drawn(Source):
    """Any rows of what one of Keras's random initializers would give for the whole table.

    TensorFlow's generator is a function of a counter, so a slice is drawn from a later count.
    """

    def __init__(self, initializer: Any, shape: tuple[int, int]) -> None:
        self._initializer, self._shape = initializer, shape
        self._taken: dict[int, Array] = {}

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    def take(self, ids: Array, seed: int | None = None) -> Array:
        """For trials before training, which ask for the same few rows again and again."""
        count, width = self._shape
        new, stride = np.setdiff1d(ids, [*self._taken]), block_rows(4 * width)
        for start in np.unique(new // stride * stride).tolist():
            own = new[(start <= new) & (new < start + stride)]
            rows = self._rows(start, min(stride, count - start))[own - start]
            self._taken.update(zip(own.tolist(), rows, strict=True))
        return np.array([self._taken[n] for n in ids.tolist()], np.float32).reshape(-1, width)

    def blocks(self) -> Iterator[Array]:
        count, stride = self._shape[0], block_rows(self._shape[1])
        return (self._rows(n, min(stride, count - n)) for n in range(0, count, stride))

    def _rows(self, first: int, count: int) -> Array:
        """Without a graph: a lookup may be holding the only thread that could run one."""
        with _hooking:  # a second hook would skip twice as far
            _hook_draws()
        before = _SLICE.set((first, count))
        try:
            with tf.init_scope(), tf.device("CPU:0"):
                rows = np.asarray(self._initializer(self._shape, dtype="float32"))
        finally:
            _SLICE.reset(before)
        require_effect(len(rows) == count, "the way in which Keras's initializers draw")
        return rows


@cache
def _hook_draws() -> None:
    def draw(step: int, original: Any, shape: Any, **named: Any) -> Any:
        if span := _SLICE.get():
            (first, count), width = span, int(shape[1])
            skipped = np.array([first * width // _GROUP * step, 0], np.uint64)
            shape, named["counter"] = [count, width], np.asarray(named["counter"]) + skipped
        return original(shape, **named)

    for name, step in _COUNTER_STEPS.items():
        hook(tf_internals.STATELESS_DRAWS, name, partial(draw, step))


def source_of(initializer: Any, shape: tuple[int, int]) -> Source | None:
    """None for an initializer that can only give a table whole."""
    if not type(initializer).__module__.startswith("keras."):
        return None
    if isinstance(initializer, _DRAWING) and isinstance(initializer.seed, int):
        return Drawn(initializer, shape)
    if isinstance(initializer, _CONSTANT) and np.isscalar(getattr(initializer, "value", 0)):
        with tf.init_scope():
            return constant(float(initializer((), dtype="float32")), shape)
    return None


def constant(value: float, shape: tuple[int, int]) -> Source:
    return Matrix(np.broadcast_to(np.float32(value), shape))

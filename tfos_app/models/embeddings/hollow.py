"""Keras variables that hold no values, and stand for those of a `Source`.

Lookups take rows from the source. Any other code that reads a `Hollow` gets it filled, and what it
assigns becomes the source. Either way the table's `home` is left alone until `move_home`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import keras
import numpy as np
import tensorflow as tf

from tfos_app.data.columns import Array
from tfos_app.models import keras_internals, tf_internals
from tfos_app.models.embeddings.ids import KEY_COLUMNS, ids_in
from tfos_app.models.embeddings.rows import Spec
from tfos_app.models.embeddings.sources import KeyedMatrix, Matrix, Source
from tfos_app.models.embeddings.tables import Part, Tables
from tfos_app.models.tensors import as_tensor

Lookup = tuple["Hollow", Array, int | None]
"""A table, ids, and the seed for those that are unknown."""

TRACING_A_STEP = ContextVar("tracing_a_step", default=False)
"""While set, a graph that asks for the variable is known to read none of it."""
ONLY_NAMING = ContextVar("only_naming", default=False)
"""The same, also outside a graph."""


@contextlib.contextmanager
def setting(flag: ContextVar[Any], value: Any = True) -> Iterator[None]:
    before = flag.set(value)
    try:
        yield
    finally:
        flag.reset(before)


class Hollow(keras.Variable):  # type: ignore[misc]
    source: Source
    rows: int
    home: Part | None = None
    _matrix: ClassVar[type[Matrix]] = Matrix
    is_filled = False
    is_watched = False
    """Whether some other graph reads it, which gives no sign of when it runs."""

    @classmethod
    def adopt(cls, variable: Any, source: Source | None = None) -> Self:
        """Changes it in place, since its layer and its optimizer hold it."""
        if not isinstance(variable, cls):
            source = source or Matrix(variable.numpy())
            variable.__class__, variable.rows = cls, variable.shape[0]
            variable.take_from(source)
        return cast(Self, variable)

    def make_ordinary(self) -> None:
        self.fill()
        del self.source
        self.__class__ = keras.Variable

    @property
    def stand_in(self) -> Any:
        """TensorFlow's variable, whatever it holds."""
        return keras_internals.backend_variable(self)

    @property
    def is_home(self) -> bool:
        return self.source is self.home and not self.is_filled

    @property
    def current(self) -> Source:
        return Matrix(np.asarray(self.stand_in.read_value())) if self.is_filled else self.source

    @property
    def value(self) -> Any:
        in_graph = not tf.executing_eagerly()
        is_unread = ONLY_NAMING.get() or (in_graph and TRACING_A_STEP.get())
        if not (is_unread or keras_internals.is_inferring_shapes()):
            self.is_watched |= in_graph
            self.fill()
        return super().value

    def numpy(self) -> Array:
        """One that is mapped from a file is not copied."""
        source = self.current
        is_mapped = isinstance(source, Matrix) and isinstance(source.values, np.memmap)
        return np.asarray(cast(Matrix, source).values) if is_mapped else source.whole()

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Any:
        if not (isinstance(value, np.ndarray) and self.shape == value.shape):
            _ = self.value
            return super().assign(value)
        self.take_from(Matrix(_kept(value)))
        if self.is_watched:
            self.fill()
        return value

    def take_from(self, source: Source) -> None:
        self.source, self.is_filled = source, False
        tf_internals.store(self.stand_in, np.zeros((0, self.shape[1]), np.float32))

    def require_rows_for(self, ids: Array) -> None:
        """A negative one has already been counted from the end."""
        if len(ids) and ids.view(np.uint64).max() >= (rows := self.rows):
            raise ValueError(
                f"the id {ids.max() if ids.min() >= 0 else ids.min() - rows} is outside "
                f"{self.path}, which has {rows} rows. Raise its input_dim, or use a "
                "DynamicEmbedding."
            )

    def fill(self) -> None:
        if not self.is_filled:
            with tf.init_scope():
                source = self.source
                # TensorFlow shares such a one's memory, and copies it before any change.
                is_scratch = isinstance(source, Matrix) and isinstance(source.values, np.memmap)
                values = cast(Matrix, source).values if is_scratch else source.whole()
                tf_internals.store(self.stand_in, as_tensor(values))
            self.is_filled = True

    def map_from(self, folder: Path, on_block: Callable[[], None]) -> None:
        """Moves its values to a file there."""
        self.take_from(self._matrix(self.current.whole(folder, on_block)))

    def move_home(self, on_block: Callable[[], None] = lambda: None) -> None:
        assert self.home
        if not self.is_home:
            self.home.write(self.current, on_block)
            self.take_from(self.home)


class Dynamic(Hollow):
    """As weights it is the matrix that `ids` describes. TensorFlow's variable is a row of zeros."""

    _matrix = KeyedMatrix
    spec: Spec
    counts: "Dynamic"

    @classmethod
    def empty(cls, variable: Any) -> Self:
        columns = variable.shape[1] + KEY_COLUMNS
        return cls.adopt(variable, KeyedMatrix(np.zeros((0, columns), np.float32)))

    @property
    def shape(self) -> Any:
        return _AnyRows(super().shape)

    @property
    def value(self) -> Any:
        return super(Hollow, self).value

    def assign(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.shape[1:] != (self.shape[1] + KEY_COLUMNS,):
            raise ValueError(
                f"{self.path} is a dynamic table of width {self.shape[1]}, and takes only an array "
                f"that get_weights gave for one; got shape {np.shape(value)}"
            )
        if value.flags.writeable and not ((ids := ids_in(value))[1:] > ids[:-1]).all():
            raise ValueError(f"the ids of {self.path}, in its last columns, have been changed")
        self.take_from(KeyedMatrix(_kept(value)))
        return value

    def take_from(self, source: Source) -> None:
        self.source = source

    def require_rows_for(self, ids: Array) -> None:
        """Any id will do."""


class _AnyRows(tf.TensorShape):  # type: ignore[misc]
    """Passes Keras's comparison with a table's matrix."""

    def __eq__(self, other: object) -> bool:
        rows = tf.TensorShape(other).as_list()
        return bool(rows == self.as_list() or rows[1:] == [self[1] + KEY_COLUMNS])

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tf.TensorShape.__hash__


def _kept(values: Array) -> Array:
    """A copy, unless nobody can change it."""
    is_safe = not values.flags.writeable and values.dtype == np.float32
    return values if is_safe else np.array(values, np.float32)


def hollow_among(variables: Sequence[Any]) -> list[Hollow]:
    return [each for each in variables if isinstance(each, Hollow)]


def take(lookups: Sequence[Lookup], through: Tables | None = None) -> list[Array]:
    """Tables that have the same owners are looked up together, `through` another way to those."""
    for table, ids, _ in lookups:
        table.require_rows_for(ids)
    homes = [table.home for table, _, _ in lookups if table.home and table.is_home]
    if len(homes) < len(lookups) or any(home.tables is not homes[0].tables for home in homes):
        return [table.current.take(ids, seed) for table, ids, seed in lookups]
    pairs = zip(homes, lookups, strict=True)
    return (through or homes[0].tables).take(
        [(home.table, 0, ids, seed is not None) for home, (_, ids, seed) in pairs]
    )

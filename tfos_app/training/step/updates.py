"""One call of `optimizer.apply` inside `train_step`, and its gradients in packed form.

Packed gradients are a list: the dense ones in flat buckets, and then the indices and the values of
each sparse one. The last layers come first, as they do in the backward pass.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from tfos_app.errors import SpecError
from tfos_app.models import keras_internals
from tfos_app.models.embeddings.hollow import Hollow
from tfos_app.models.keras_internals import patched, require_effect
from tfos_app.models.state import optimizers_of

Packed = list[Any]

_BUCKET_VALUES = 2 << 20


@dataclass(frozen=True, eq=False)
class Update:
    optimizer: Any
    dense: Sequence[Any]
    sparse: Sequence[Any]
    offered: Sequence[Any]
    """As the step gave them, with those that have no gradient. A custom `apply` may count them."""
    halves: Sequence[Any] = ()
    """Those whose gradients are computed in float16."""

    @classmethod
    def of(
        cls, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]
    ) -> tuple["Update", Packed]:
        pairs = [(v, g) for v, g in zip(variables, grads, strict=True) if g is not None]
        dense = [v for v, g in pairs if not isinstance(g, tf.IndexedSlices)]
        sparse = [v for v, g in pairs if isinstance(g, tf.IndexedSlices)]
        update = cls(optimizer, dense, sparse, variables, [v for v, g in pairs if _is_half(g)])
        return update, update.pack({id(v): g for v, g in pairs})

    @property
    def variables(self) -> list[Any]:
        return [*self.dense, *self.sparse]

    @property
    def dtype(self) -> Any:
        return tf.float64 if any(v.dtype == "float64" for v in self.variables) else tf.float32

    @property
    def buckets(self) -> list[list[Any]]:
        return in_buckets(self.dense[::-1])

    def signature(self) -> list[Any]:
        specs = [tf.TensorSpec([sum(map(size_of, each))], self.dtype) for each in self.buckets]
        for table in self.sparse:
            values = tf.TensorSpec([None, *table.shape[1:]], self.dtype)
            specs += [tf.TensorSpec([None], tf.int64), values]
        return specs

    def restricted(self, keep: Callable[[Any], bool]) -> "Update":
        return replace(self, dense=[*filter(keep, self.dense)], sparse=[*filter(keep, self.sparse)])

    @property
    def without_tables(self) -> "Update":
        """What is left for Keras's optimizer, once the owners of hollow tables have theirs."""
        return self.restricted(lambda variable: not isinstance(variable, Hollow))

    def pack(self, gradients: dict[int, Any]) -> Packed:
        """`gradients` is keyed by the id of each variable."""
        packed = [
            _flatten([tf.ensure_shape(gradients[id(v)], v.shape) for v in bucket], self.dtype)
            for bucket in self.buckets
        ]
        for table in self.sparse:
            slices = gradients[id(table)]
            values = tf.ensure_shape(slices.values, [None, *table.shape[1:]])
            packed += [tf.cast(slices.indices, tf.int64), tf.cast(values, self.dtype)]
        return packed

    def unpack(self, packed: Packed) -> dict[int, Any]:
        gradients: dict[int, Any] = {}
        flats, sparse = dense_and_sparse(packed)
        for flat, bucket in zip(flats, self.buckets, strict=True):
            gradients |= zip(map(id, bucket), _unflatten(flat, bucket), strict=True)
        for table, indices, values in zip(self.sparse, sparse[::2], sparse[1::2], strict=True):
            shape = tf.constant(tuple(table.shape), tf.int64)
            gradients[id(table)] = tf.IndexedSlices(tf.cast(values, table.dtype), indices, shape)
        return gradients

    def apply(self, packed: Packed) -> None:
        if not self.variables:
            self.optimizer.iterations.assign_add(1)
            return
        gradients = self.unpack(packed)
        variables = self.variables if has_stock_apply(self.optimizer) else list(self.offered)
        halves = [gradients[id(v)] for v in self.halves if id(v) in gradients]
        with _seeing_overflow(self.optimizer, halves):
            # Through the class, since the instance's method may be intercepted.
            type(self.optimizer).apply(
                self.optimizer, [gradients.get(id(v)) for v in variables], variables
            )


def has_stock_apply(optimizer: Any) -> bool:
    return type(optimizer).apply is keras.optimizers.Optimizer.apply


def compiled(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)


def weighted(packed: Packed, share: Any) -> Packed:
    """A worker with no rows sends zeros, whatever its stand-in row produced."""
    share, (buckets, sparse) = tf.cast(share, packed[-1].dtype), dense_and_sparse(packed)
    result = [tf.math.multiply_no_nan(bucket, share) for bucket in buckets]
    for indices, values in zip(sparse[::2], sparse[1::2], strict=True):
        count = tf.where(share > 0, tf.size(indices), 0)
        result += [indices[:count], values[:count] * share]
    return result


def dense_and_sparse(packed: Packed) -> tuple[Packed, Packed]:
    count = next((n for n, part in enumerate(packed) if part.dtype.is_integer), len(packed))
    return packed[:count], packed[count:]


def in_buckets(variables: Sequence[Any]) -> list[list[Any]]:
    """A large one is alone in its bucket, and so is never copied to be joined with others."""
    buckets: list[list[Any]] = []
    room = 0
    for variable in variables:
        if not buckets or size_of(variable) > room:
            buckets, room = [*buckets, []], _BUCKET_VALUES
        buckets[-1].append(variable)
        room -= size_of(variable)
    return buckets


def size_of(variable: Any) -> int:
    return math.prod(variable.shape)


def _flatten(tensors: Sequence[Any], dtype: Any) -> Any:
    parts = [tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors]
    return tf.concat(parts, 0) if parts[1:] else parts[0]


def _unflatten(flat: Any, variables: Sequence[Any]) -> list[Any]:
    parts = tf.split(flat, [size_of(v) for v in variables]) if variables[1:] else [flat]
    return [tf.cast(tf.reshape(p, v.shape), v.dtype) for p, v in zip(parts, variables, strict=True)]


@contextlib.contextmanager
def intercepting(
    model: Any, handle: Callable[[Update, Packed, Sequence[Any]], object]
) -> Iterator[None]:
    """While a step is traced, sends gradients to `handle`, packed and as given, and not on.

    This is the outermost call, so clipping, accumulation and loss scaling see the summed gradient.
    """
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers_of(model):
            stack.enter_context(patched(optimizer, "apply", _interceptor(optimizer, handle)))
        yield


def _interceptor(optimizer: Any, handle: Callable[[Update, Packed, Sequence[Any]], object]) -> Any:
    def apply(grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        variables = list(trainable_variables or keras_internals.built_for(optimizer))
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer), tf.init_scope():
                optimizer.build(variables)
            optimizer.built = True
        if not (given := [each for each in grads if each is not None]):
            raise SpecError("the loss has no gradient for any of the model's weights")
        handle(*Update.of(optimizer, grads, variables), given)

    return tf.autograph.experimental.do_not_convert(apply)


def _is_half(gradient: Any) -> bool:
    """Whether it was computed in float16, perhaps with a regularizer's added."""
    op = gradient.op if tf.is_symbolic_tensor(gradient) else None
    if op is not None and op.type == "AddN":
        return any(map(_is_half, op.inputs))
    return op is not None and op.type == "Cast" and op.inputs[0].dtype == tf.float16


@contextlib.contextmanager
def _seeing_overflow(optimizer: Any, halves: Sequence[Any]) -> Iterator[None]:
    """Has a `LossScaleOptimizer` skip the steps that it would skip in one process.

    `halves` are the summed gradients that came from float16, and would have overflowed there.
    """
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield
        return
    original, calls = optimizer.check_finite, []

    def check_finite(gradients: Sequence[Any]) -> Any:
        calls.append(True)
        # Of a sparse gradient, Keras sees only one of the rows that share an id.
        values = [each.values if isinstance(each, tf.IndexedSlices) else each for each in gradients]
        return original([*values, *(tf.cast(each, tf.float16) for each in halves)])

    with patched(optimizer, "check_finite", tf.autograph.experimental.do_not_convert(check_finite)):
        yield
    require_effect(bool(calls), "LossScaleOptimizer.check_finite")

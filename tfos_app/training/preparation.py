"""The user's `preprocess` and `augment` on a node's rows, and which row made one of them fail."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from tfos_app.cluster.node.client import FAILED_ROW
from tfos_app.cluster.node.runtime import TRAINING_DATA, Runtime
from tfos_app.data import integers, objects
from tfos_app.data.columns import (
    NO_TYPE,
    Array,
    Batch,
    ColumnType,
    Schema,
    Values,
    aligned_empty,
    as_lists,
    bytes_per_row,
    conformed,
    schema_of,
    type_of,
)
from tfos_app.data.feed.packed import Rows
from tfos_app.data.feed.shard import Shard
from tfos_app.errors import SpecError
from tfos_app.models.inputs import Inputs
from tfos_app.training.config import FitConfig

_SAMPLE_ROWS = 8
_PREPROCESS_ROWS = 1024
_MOST_DENSE_BYTES = 64 << 20
# The most by which `preprocess` may enlarge rows for its result to be cached. Else it runs again.
_CACHED_GROWTH = 2


@dataclass(frozen=True)
class Results:
    """The types and shapes that one of the user's functions must always give."""

    first: Batch
    """What it gave for the first few rows."""
    schema: Schema
    listed: set[str]

    @classmethod
    def of(cls, made: objects.Applied, given: Schema) -> "Results":
        schema = schema_of(made.batch)
        for name in (name for name in made.listed if schema[name].shape):
            if None in given.get(name, schema[name]).shape[:1]:
                schema[name] = as_lists(schema[name])
        return cls(made.batch, schema, made.listed)

    @property
    def sample(self) -> Batch:
        return {name: conformed(self.first[name], kind) for name, kind in self.schema.items()}

    def for_model(self, inputs: Inputs) -> "Results":
        """The first few lists may have one length by chance."""
        lists = (name for name in self.listed if name in inputs.variable)
        kinds = {name: inputs.list_type(name, self.schema[name]) for name in lists}
        return replace(self, schema=self.schema | kinds)


@dataclass(frozen=True)
class Preparation:
    config: FitConfig
    runtime: Runtime
    shard: Shard
    first_rows: Rows
    """The same on every node, as the source gave them."""
    preprocessed: Results | None = None
    augmented: Results | None = None

    @classmethod
    def of(cls, config: FitConfig, runtime: Runtime, name: str) -> "Preparation":
        """Every node calls this."""
        shard = runtime.shards[name]
        if not shard.dataset.rows:
            raise SpecError(f"the {name} data has no rows")
        count = _SAMPLE_ROWS if config.preprocess or config.initial_weights else 1
        own = shard.first(count) if runtime.node.is_chief else None
        first = runtime.controller.from_chief(own, everyone=True)
        assert first
        made = cls(config, runtime, shard, first)
        if config.preprocess:
            result = made._naming_the_row("preprocess", partial(made._apply, first), first.origins)
            made._refuse_batch_statistics(result.batch)
            made = replace(made, preprocessed=Results.of(result, shard.dataset.schema))
            if _packed(result.batch, first).nbytes <= _CACHED_GROWTH * first.nbytes:
                made = made._caching()
        if config.augment and name == TRAINING_DATA:
            result = made._augment(made.plain_sample, first.origins[:1], 0, 0)
            made = replace(made, augmented=Results.of(result, made._plain_schema))
        return made

    def for_model(self, inputs: Inputs) -> "Preparation":
        made = replace(
            self,
            preprocessed=self.preprocessed and self.preprocessed.for_model(inputs),
            augmented=self.augmented and self.augmented.for_model(inputs),
        )
        return made._caching() if self.shard.convert else made

    @property
    def plain_samples(self) -> Batch:
        """The first few rows before `augment`."""
        if self.preprocessed:
            return self.preprocessed.sample
        return self.first_rows.batch(self.shard.dataset.schema)

    @property
    def plain_sample(self) -> Batch:
        return {name: values[:1] for name, values in self.plain_samples.items()}

    @property
    def runs_preprocess(self) -> bool:
        """On what the shard gives."""
        return self.preprocessed is not None and self.shard.convert is None

    def plain(self, rows: Rows, only: str | None = None) -> Batch:
        """What the shard gave, as it is before `augment`. `only` is the one column needed."""
        if self.runs_preprocess:
            return self._preprocess(rows)
        schema = self._plain_schema
        return rows.batch(schema if only is None else {only: schema[only]})

    def first(self, count: int) -> Rows | None:
        """Of this node's rows, as the shard gives them."""
        rows = self.shard.first(count)
        return self._converted(rows) if rows and self.shard.convert else rows

    def augment(self, batch: Batch, origins: Array, epoch: int, step: int) -> Batch:
        return self._augment(batch, origins, epoch, step).batch

    @property
    def _plain_schema(self) -> Schema:
        return self.preprocessed.schema if self.preprocessed else self.shard.dataset.schema

    def _refuse_batch_statistics(self, together: Batch) -> None:
        """With those, a row would get other inputs in scoring, and in each batch."""
        rows, half = len(self.first_rows), len(self.first_rows) // 2
        if not half:
            return
        apart = self._apply(self.first_rows, slice(half, rows)).batch
        if changed := [n for n, values in apart.items() if _differ(values, together[n][half:])]:
            again = self._apply(self.first_rows, slice(0, rows)).batch
            # Random draws say nothing either way.
            if steady := [name for name in changed if not _differ(again[name], together[name])]:
                raise SpecError(
                    f"what preprocess makes of a row depends on the other rows of its batch, in "
                    f"{steady}. Use constants, or a layer such as Normalization with adapt=True."
                )

    def _caching(self) -> "Preparation":
        return replace(self, shard=replace(self.shard, convert=self._converted))

    def _augment(self, batch: Batch, origins: Array, epoch: int, step: int) -> objects.Applied:
        def call(rows: slice) -> objects.Applied:
            # Seeded for each batch, so that a resumed run draws the same numbers.
            np.random.seed([self.config.seed, self.runtime.rank, epoch, step % 2**32])
            random.seed(int(np.random.randint(2**31)))
            given = {name: values[rows] for name, values in batch.items()}
            return self._result("augment", given, self._plain_schema, self.augmented)

        return self._naming_the_row("augment", call, origins)

    def _apply(self, part: Rows, rows: slice) -> objects.Applied:
        given = part.slice(rows.start, rows.stop).batch(schema := self.shard.dataset.schema)
        return self._result("preprocess", given, schema, self.preprocessed)

    def _preprocess(self, whole: Rows) -> Batch:
        schema, size = self.shard.dataset.schema, _PREPROCESS_ROWS
        if any(kind.is_sparse for kind in schema.values()):
            dense_bytes = bytes_per_row(self.first_rows.batch(schema), as_dense=True)
            size = max(1, min(size, _MOST_DENSE_BYTES // dense_bytes))
        parts = (whole.slice(n, n + size) for n in range(0, len(whole), size))
        made = (
            self._naming_the_row("preprocess", partial(self._apply, p), p.origins) for p in parts
        )
        return stacked([each.batch for each in made])

    def _converted(self, rows: Rows) -> Rows:
        return _packed(self._preprocess(rows), rows)

    def _result(
        self, title: str, given: Batch, schema: Schema, like: Results | None
    ) -> objects.Applied:
        function, wanted = getattr(self.config, title), self.config.uses.columns
        made = objects.applied(title, function, given, schema, wanted)
        self.runtime.controller.note_progress()
        made.refuse_gaps()
        if not like:
            return made
        batch = {n: _conformed(title, n, made.batch[n], kind) for n, kind in like.schema.items()}
        return replace(made, batch=batch)

    def _naming_the_row(
        self, function: str, call: Callable[[slice], objects.Applied], origins: Array
    ) -> objects.Applied:
        try:
            return call(slice(0, len(origins)))
        except Exception as error:
            if (row := _failing_row(call, 0, len(origins))) is not None:
                setattr(error, FAILED_ROW, (function, self.shard.dataset.name, int(origins[row])))
            raise


def stacked(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return {name: _joined([batch[name] for batch in batches]) for name in batches[0]}


def _joined(parts: Sequence[Values]) -> Values:
    if isinstance(parts[0], pa.Array):
        return pa.concat_arrays(parts)
    shape, dtype = (sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype
    return np.concatenate(parts, out=None if dtype.hasobject else aligned_empty(shape, dtype))


def _differ(one: Values, other: Values) -> bool:
    """Beyond rounding. Other shapes are reported where they are used."""
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return False
    if one.shape != other.shape or object in (one.dtype, other.dtype):
        return one.shape == other.shape and not np.array_equal(one, other)
    scale = np.abs(other[np.isfinite(other)]).max(initial=0)
    return not np.allclose(one, other, 0, 1e-3 * scale, equal_nan=True)


def _packed(batch: Batch, source: Rows) -> Rows:
    return Rows.of(batch, schema_of(batch), source.keys, source.origins)


def _conformed(function: str, name: str, values: Values, like: ColumnType) -> Values:
    """The step is traced for one type and shape."""
    kind = type_of(values)
    is_empty = kind.dtype == NO_TYPE or 0 in kind.shape
    sizes = zip(kind.shape, like.shape, strict=False)
    has_rank = len(kind.shape) == len(like.shape) or (is_empty and None in like.shape)
    if not has_rank or any(
        wanted is not None and size not in (wanted, -1) for size, wanted in sizes
    ):
        raise SpecError(
            f"column {name!r} is ragged: {function} gave it arrays of shape {like.shape} and of "
            f"shape {kind.shape}. Pad or cut them to one length, or give them as a list of rows "
            "to an Input((None,))."
        )
    if kind.dtype == like.dtype or is_empty or (kind.is_text and like.is_text):
        # A copy, since the function may fill the same array again while a step reads it.
        return conformed(_joined([values]), like)
    kinds = np.dtype(kind.numpy_type).kind + np.dtype(like.numpy_type).kind
    if kinds == "ff" or (
        kind.bounds and kinds[1] in "iuf" and integers.holds(like.dtype, kind.bounds)
    ):
        return conformed(values, like)
    raise SpecError(
        f"{function} gave column {name!r} as {like.dtype} at first, and now as another type, "
        f"{kind.dtype}. Have it always return the same one, with astype."
    )


def _failing_row(call: Callable[[slice], object], start: int, end: int) -> int | None:
    """By halving a span of rows that has failed. None if no row fails alone."""
    if end - start == 1:
        return start
    middle = (start + end) // 2
    for half in (slice(start, middle), slice(middle, end)):
        try:
            call(half)
        except Exception:
            return _failing_row(call, half.start, half.stop)
    return None

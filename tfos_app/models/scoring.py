"""A loaded model applied to raw columns, for `predict`, `evaluate` and `load_model`.

A row's answer must not depend on its neighbours. So a row with a null is left out and spoils no
other, and `calls.py` keeps padding from changing it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfos_app.data import objects
from tfos_app.data.columns import (
    NO_TYPE,
    Array,
    Batch,
    Schema,
    bytes_per_row,
    conformed,
    merge_schemas,
    merged_type,
    null_rows,
    refuse,
    rows_in,
    schema_of,
    settled,
    take,
    type_of,
)
from tfos_app.data.selection import Selection, problem_with
from tfos_app.errors import SpecError
from tfos_app.models.calls import Calls
from tfos_app.models.columns import BatchFunction, Columns, ColumnUses, check_order, names_in
from tfos_app.models.devices import off_gpu
from tfos_app.models.inputs import LONGEST, Inputs
from tfos_app.models.metrics import Metrics
from tfos_app.models.outputs import declared_outputs, to_arrow
from tfos_app.models.saving.loading import PackedModel, is_wrapper
from tfos_app.models.saving.stored_code import read_preprocess
from tfos_app.models.saving.stored_inputs import StoredInputs
from tfos_app.models.state import values_of
from tfos_app.models.steps import own_step
from tfos_app.models.tensors import spec_of, tensors
from tfos_app.spec import check_count
from tfos_app.system.pickling import WithSource

_DEFAULT_BATCH_SIZE = 1024
_SAMPLE_ROWS = 8
_MOST_DENSE_BYTES = 64 << 20

Piece = tuple[Array, Any]
"""The numbers of some rows of a batch, and something for those rows."""
MetricState = tuple[Schema, Batch, list[Array]]
"""Of a part of the data: its types, a few rows, and the values of the metric variables."""


@dataclass(frozen=True)
class Request:
    """What a caller asks of a model. What is None follows from the model."""

    x: Columns | None = None
    y: Columns | None = None
    sample_weight: Columns | None = None
    batch_size: int | None = None
    preprocess: BatchFunction | None = None
    evaluates: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"preprocess": WithSource(self.preprocess)}

    def scorer(self, packed: PackedModel, stored_function: BatchFunction | None = None) -> "Scorer":
        """`stored_function` is the model's `preprocess`, if the caller has loaded it already."""
        size = _DEFAULT_BATCH_SIZE if self.batch_size is None else self.batch_size
        check_count("batch_size", size, 1)
        stored, function = packed.inputs, self.preprocess
        if not packed.is_saved_model:
            function = function or stored_function or read_preprocess(packed.file, packed.trusted)
        elif function and stored.has_preprocess:
            raise SpecError("this SavedModel includes its preprocess, so pass no other.")
        if (x := stored.x if self.x is None else self.x) is None:
            raise SpecError("this model does not know its columns, so name them with x=...")
        uses = ColumnUses(
            x, stored.y if self.y is None and self.evaluates else self.y, self.sample_weight
        )
        check_order("y", _in_order(stored.y), _in_order(uses.y))
        renamed = {} if stored.x in (None, x) else off_gpu(_renamed, packed.outline, x)

        def now_named(by_name: Mapping[str, Any]) -> dict[str, Any]:
            # A column that takes another's place has that one's facts, and not its own.
            own = {name: value for name, value in by_name.items() if name not in renamed}
            return own | {new: by_name[old] for old, new in renamed.items() if old in by_name}

        if function:
            selection = self._for_preprocess(stored, uses)
        else:
            selection = Selection(uses.columns, fill=now_named(stored.fill), is_lenient=True)
        times = Selection(optional=(*stored.columns,)).times_in(stored.source_types)
        selection = replace(selection, times=now_named(times), trained=now_named(stored.columns))
        pad_to = now_named(stored.pad_to)
        return Scorer(packed, self, uses, function, size, selection, replace(stored, pad_to=pad_to))

    def _for_preprocess(self, stored: StoredInputs, uses: ColumnUses) -> Selection:
        """Another function may read any column, and so may one that makes other targets."""
        blank = () if self.evaluates else stored.for_targets
        offered = (name for name in (*stored.columns, *uses.columns) if name not in blank)
        needs = () if self.preprocess else tuple(stored.needs or ())
        everything = self.evaluates or bool(self.preprocess)
        return Selection(needs, (*offered,), everything, stored.fill, is_lenient=True)


def _renamed(packed: PackedModel, x: Columns) -> dict[str, str]:
    """From each column that the model was trained on to the one that takes its place."""
    assert packed.inputs.x
    before, now = (Inputs(packed.shared(), ColumnUses(n)).ordered for n in (packed.inputs.x, x))
    check_order("x", before, now)
    return dict(zip(before, now, strict=True)) if len(before) == len(now) else {}


def _in_order(columns: Columns | None) -> list[str]:
    return [] if isinstance(columns, Mapping) else names_in("y", columns)


@dataclass(frozen=True)
class Scorer:
    packed: PackedModel
    request: Request
    uses: ColumnUses
    preprocess: BatchFunction | None
    batch_size: int
    selection: Selection
    stored: StoredInputs

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"preprocess": WithSource(self.preprocess)}

    @property
    def model(self) -> Any:
        return self.packed.shared()

    @property
    def outline(self) -> "Scorer":
        """For the driver, which needs no answers of it."""
        return replace(self, packed=self.packed.outline)

    def check_model(self) -> None:
        """Loads it, so that what is wrong with it shows before any task starts."""
        model, x = self.model, self.uses.x
        inputs = model.input if is_wrapper(model) else None
        keys = x if isinstance(x, Mapping) else names_in("x", x)
        if isinstance(inputs, Mapping) and len(inputs) > 1 and set(keys) != set(inputs):
            raise SpecError(
                f"this SavedModel's inputs have no order. Give x as a dict from {list(inputs)} "
                "to columns."
            )

    def problems(self, schema: Schema) -> list[str]:
        """For a caller that must have an answer for every row."""
        strict = self._without_nulls(schema)
        judged = (name for name in schema if name in strict or name in self.selection.names)
        return [*filter(None, (problem_with(n, schema[n], n not in strict) for n in judged))]

    def predict(self, batch: Batch, model: Any = None) -> Iterator[Piece]:
        """The outputs as arrays, in the model's own structure. A row with a null is in no piece."""
        model = self.model if model is None else model
        inputs = Inputs(model, self.uses)
        calls = self._calls(model, inputs)
        for rows, part in self._parts(batch, inputs):
            for chosen, given in calls.parts(part):
                for output in keras.tree.flatten(outputs := calls.outputs_of(given)):
                    if len(output) != len(chosen):
                        raise SpecError(
                            f"the model returned {len(output)} results for {len(chosen)} rows"
                        )
                yield rows[chosen], outputs

    def column(
        self,
        batch: Batch,
        kind: pa.DataType | None = None,
        finish: Callable[[Any], Any] = lambda outputs: outputs,
    ) -> pa.Array:
        """The outputs in the order of the rows, with a null for a row that lacks an input."""
        places, results, done = np.full(rows_in(batch), -1), [], 0
        for rows, outputs in self.predict(batch):
            results.append(to_arrow(finish(outputs)))
            places[rows] = np.arange(done, done := done + len(rows))
            if kind not in (None, results[-1].type):
                raise SpecError(
                    f"the model now gives {results[-1].type}, and the column was made for {kind}. "
                    "Call predict again."
                )
        if not results:
            if kind is None and (declared := declared_outputs(self.model)) is not None:
                kind = to_arrow(finish(declared)).type
            return pa.nulls(len(places), kind)
        whole, is_in_order = pa.concat_arrays(results), np.array_equal(places, np.arange(done))
        return whole if is_in_order else whole.take(pa.array(places, mask=places < 0))

    def measure(self, batches: Iterable[Batch]) -> Iterator[MetricState]:
        run, first, schema = self._evaluation(), Batch(), Schema()
        self.model.reset_metrics()
        for batch in batches:
            # After an unfit column, it only looks for more of them.
            if not self.problems(schema := merge_schemas([schema, schema_of(batch)])):
                first = first or take(batch, np.arange(min(_SAMPLE_ROWS, rows_in(batch))))
                run(batch)
        if schema:
            variables = {id(v): v for v in self.model.metrics_variables}.values()
            yield schema, first, values_of(variables)

    def combine(self, states: Sequence[MetricState]) -> dict[str, Any]:
        refuse(self.problems(merge_schemas(schema for schema, _, _ in states)))
        run, first = self._evaluation(), states[0][1]
        run(first)  # Keras builds its metrics at the first batch
        metrics = Metrics(self.model)

        def values_after(*batches: Batch) -> list[Array]:
            metrics.reset()
            for batch in batches:
                run(batch)
            return metrics.values()

        if states[1:]:
            metrics.learn(values_after, first, states[-1][1])
        return metrics.results([values for _, _, values in states])

    def _evaluation(self) -> Callable[[Batch], None]:
        model, inputs = self.model, Inputs(self.model, self.uses)
        # With the model, which outlives a task: tracing may cost more than a partition's rows.
        steps = vars(model).setdefault("_tfos_test_steps", {})

        def step(columns: dict[str, Any]) -> None:
            key = repr((self.uses, {n: spec_of(t) for n, t in columns.items() if t.shape.rank}))
            traced = steps.get(key) or tf.function(
                own_step(model, "test_step", inputs), reduce_retracing=True, autograph=False
            )
            traced(columns)
            steps[key] = traced  # only now, as one whose first call failed can make no variable

        def run(batch: Batch) -> None:
            for _, part in self._parts(batch, inputs):
                for _, given in self._calls(model, inputs).parts(part):
                    step(self._tensors(given))

        return run

    def _without_nulls(self, present: Iterable[str]) -> list[str]:
        """The columns in which the model has never been given one."""
        stored, names = self.stored, self.selection.names
        if self.preprocess:
            is_known = stored.needs is not None or self.request.preprocess
            names = (*((stored.needs or ()) if is_known else stored.columns),)
            names += (*stored.for_targets,) if self.request.evaluates else ()
        takes_nulls = {name for name, kind in stored.columns.items() if kind.has_nulls}
        return [name for name in {*names}.intersection(present) if name not in takes_nulls]

    def _parts(self, batch: Batch, inputs: Inputs) -> Iterator[Piece]:
        """What the model takes, for a few rows at a time."""
        refuse(self.selection.problems(schema_of(_odd(batch))))
        rows = _whole_rows(
            rows_in(batch), (null_rows(batch[n]) for n in self._without_nulls(batch))
        )
        is_wide = any(type_of(values).is_sparse for values in _odd(batch).values())
        most = _MOST_DENSE_BYTES // bytes_per_row(batch, True) if is_wide else self.batch_size
        batch, size = _some(batch, rows), max(1, min(most, self.batch_size))
        for start in range(0, len(rows), size):
            part = {name: values[start : start + size] for name, values in batch.items()}
            whole, part = self._prepared(part)
            if len(whole):
                inputs.check_integers(part := inputs.with_lists(part, self.stored.pad_to))
                yield rows[start + whole], part

    def _prepared(self, part: Batch) -> tuple[Array, Batch]:
        """The rows that `preprocess` leaves no null in, and its columns for those."""
        count, stored = rows_in(part), self.stored
        if not self.preprocess:
            odd, schema = _as_in_training(_odd(part), stored.columns)
            # A SavedModel that includes `preprocess` takes NaN for a null.
            gaps = {name: odd[name] for name, kind in schema.items() if kind.has_nulls}
            return np.arange(count), part | odd | objects.Given(gaps, schema)
        part, schema = _as_in_training(part, stored.columns)
        for name in () if self.request.evaluates else stored.for_targets:
            if not (self.request.preprocess and name in part):
                part[name] = objects.blank(count, kind := stored.columns[name])
                schema[name] = kind
        # As in training, it may change them in place.
        part = {name: v.copy() if isinstance(v, np.ndarray) else v for name, v in part.items()}
        made = objects.applied("preprocess", self.preprocess, part, schema, self.uses.columns)
        if self.request.evaluates:
            made.refuse_gaps()
        whole = _whole_rows(count, made.gaps.values())
        return whole, _some(made.batch, whole)

    def _calls(self, model: Any, inputs: Inputs) -> Calls:
        def outputs_of(part: Batch) -> Any:
            return model.predict_on_batch(inputs.features(self._tensors(part)))

        is_sized = self.request.batch_size is not None
        return Calls(
            outputs_of, inputs.padded, self.stored.pad_to, self.request.evaluates, is_sized
        )

    def _tensors(self, part: Batch) -> dict[str, Any]:
        least = {LONGEST + n: tf.constant(size, tf.int64) for n, size in self.stored.pad_to.items()}
        return tensors(part) | least


def _odd(batch: Batch) -> Batch:
    return {name: values for name, values in batch.items() if not isinstance(values, np.ndarray)}


def _whole_rows(count: int, gaps: Iterable[Array]) -> Array:
    return np.flatnonzero(~np.logical_or.reduce([np.zeros(count, bool), *gaps]))


def _some(batch: Batch, rows: Array) -> Batch:
    if len(rows) == rows_in(batch):
        return batch
    return {name: settled(values) for name, values in take(batch, rows).items()}


def _as_in_training(batch: Batch, trained: Schema) -> tuple[Batch, Schema]:
    """A few rows may have no null, or lists of one length, where the whole column had."""
    schema = schema_of(batch)
    for name, own in schema.items():
        known = trained.get(name, own)
        if known.dtype != NO_TYPE and not (kind := merged_type(name, known, own)).problem:
            is_same_form = known.is_regular and own.is_regular and known.shape != own.shape
            schema[name] = own if is_same_form else kind
    return {name: conformed(batch[name], kind) for name, kind in schema.items()}, schema

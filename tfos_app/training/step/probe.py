"""Finding out what a step needs to equal one process, by running one batch whole and in two parts.

Each loss, gradient, log and metric of the parts must add up to that of the whole. Where one does
not, the `Plan` gains a correction and the batch runs again. What no correction mends is refused.

Random draws are made constant meanwhile, and `BatchNormalization` uses its moving statistics, so
neither is taken for a difference. No optimizer runs, and every variable is put back.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_app.data.columns import Array, Batch, rows_in, take
from tfos_app.errors import SpecError
from tfos_app.models import keras_internals, tf_internals
from tfos_app.models.embeddings.dynamic import DynamicEmbedding
from tfos_app.models.keras_internals import layers_of
from tfos_app.models.metrics import Metrics, are_close
from tfos_app.models.state import assign, optimizers_of, values_of
from tfos_app.models.tensors import signature, tensors
from tfos_app.training.step.split import POSITION, Plan, Site, Split
from tfos_app.training.step.tracing import Step

_MOST_PLANS = 6
_MOST_PASSES = 8
_SCALE_STEP = 8
_MIXING = re.compile("correlation|cosine|circle|dice|tversky", re.IGNORECASE)
_ONLY_READING = {"ReadVariableOp", "ResourceGather", "VariableShape"}
_DRAW = re.compile(r"(Stateless|Stateful)?(Random|Truncated|Parameterized|Standard|Uniform)\w*")
# Above most rates of dropout, so that it drops nothing.
_DRAWN = 0.75


class _Unequal(Exception):
    """Names the part of the step that cannot equal one process."""


def is_known_to_split(step: Step) -> bool:
    """Whether Keras's own parts say all there is to know, given that none is the user's."""
    compiled = keras.tree.flatten(keras_internals.compile_arguments(step.model))
    names = [
        each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__)
        for each in compiled
    ]
    graphs = layers_of(step.model, keras.Function)
    return not (
        any(map(_MIXING.search, names))
        or any(not isinstance(each, keras.Layer) for graph in graphs for each in graph.operations)
        or any(each.activity_regularizer for each in layers_of(step.model))
        or layers_of(step.model, keras.layers.Lambda)
    )


def planned(step: Step, batch: Batch, metrics: Metrics, *, splits: bool, per_worker: bool) -> Plan:
    """Also has `metrics` learn how to merge. Without `splits`, each batch is one worker's."""
    batch = batch | {POSITION: np.arange(rows_in(batch))}
    plan = (
        replace(step.whole_batch_plan, sums_at_tape=step.works_on_gradients) if splits else Plan()
    )
    accepted, unequal = None, "the step"
    for _ in range(_MOST_PLANS):
        try:
            with _Trial(replace(step, plan=plan), batch, metrics) as trial:
                outcomes, accepted = trial.whole_and_parts() if splits else None, plan
                plan, unequal = trial.revised(*outcomes) if outcomes else (plan, unequal)
                if plan == accepted:
                    trial.learn_merging(strict=not per_worker)
                    return plan
        except _Unequal as error:
            unequal = str(error)
            break
        except (ValueError, TypeError, tf.errors.OpError):
            # Gathering is a guess: the tensors may have more than the batch's rows.
            if accepted is None or plan.gathered == accepted.gathered:
                raise
            break
    if per_worker and accepted:
        return accepted
    raise SpecError(
        f"{unequal} is not the same on a worker's share of a batch as on the whole batch, so this "
        "model would not train as it does in one process. Pass per_worker=True to accept that, use "
        "one worker, or give what mixes the rows to compile() as the loss."
    )


@dataclass
class _Outcome:
    seen: dict[Site, Array]
    metrics: list[Array]
    variables: list[Array]


class _Trial(contextlib.AbstractContextManager["_Trial"]):
    """One trace of the step. It stands in for the other worker, by replaying what that one sent."""

    def __init__(self, step: Step, batch: Batch, metrics: Metrics) -> None:
        self._step, self._batch, self._metrics = step, batch, metrics
        self._titles: dict[Site, str] = {}
        self._seen: dict[Site, Array] = {}
        self._sent: dict[int, dict[int, Array]] = {}
        self._part, self._places = 0, count()
        with _without_chance(step.model):
            scalar = tf.TensorSpec([], tf.float64)
            function = tf.function(self._trace, autograph=False)
            self._function = function.get_concrete_function(signature(batch), scalar, scalar)
        scaling = (each for each in optimizers_of(step.model) if hasattr(each, "dynamic_scale"))
        self._scales = [optimizer.dynamic_scale for optimizer in scaling]
        self._scales_before = values_of(self._scales)
        own = {id(variable.value) for variable in (*metrics.variables, *self._scales)}
        self._written = [v for v in _written_by(self._function.graph) if id(v) not in own]
        self._before = [variable.numpy() for variable in self._written]
        is_half = any("float16" in layer.compute_dtype for layer in layers_of(step.model))
        # A GPU multiplies with fewer bits, and with others for another number of rows.
        self._tolerance = (
            5e-2 if is_half else 5e-3 if tf.config.get_visible_devices("GPU") else 2e-5
        )
        cut = max(1, rows_in(batch) // 3)
        self._parts = [slice(cut), slice(cut, None)]
        self._shares = [cut / rows_in(batch), 1 - cut / rows_in(batch)]

    def __exit__(self, *_: object) -> None:
        self._restore()
        assign(self._scales, self._scales_before)
        self._metrics.reset()

    def whole_and_parts(self) -> tuple[_Outcome, list[_Outcome]] | None:
        """None if they cannot be compared: Python code draws numbers, or a value is not finite."""
        while True:
            whole, again, parts = self._run(slice(None)), self._run(slice(None)), self._run_parts()
            seen = [values for outcome in (whole, *parts) for values in outcome.seen.values()]
            is_finite = all(np.isfinite(values).all() for values in seen)
            if is_finite or not (high := [each for each in self._scales if each.numpy() > 1]):
                break
            for scale in high:  # as Keras would, over the first steps
                scale.assign(max(1.0, float(scale.numpy()) / _SCALE_STEP))
        is_repeatable = all(
            np.isfinite(values).all()
            and site in again.seen
            and self._close(values, again.seen[site])
            for site, values in whole.seen.items()
        )
        return (whole, parts) if is_repeatable else None

    def revised(self, whole: _Outcome, parts: Sequence[_Outcome]) -> tuple[Plan, str]:
        """The plan with the next corrections, and a name for what they correct."""
        plan = self._step.plan
        for kinds in (("loss", "term"), ("objective",), ("gradient", "applied"), ("log",)):
            unequal = [
                s for s in whole.seen if s[0] in kinds and not self._adds_up(s, whole, parts)
            ]
            # A later gradient may only follow from an earlier one.
            for site in unequal[:1] if "gradient" in kinds else unequal:
                plan = self._corrected(plan, site, whole, parts)
            if unequal:
                return plan, self._titles[unequal[0]]
        for n, variable in enumerate(self._written):
            values = [outcome.variables[n] for outcome in (whole, *parts)]
            if variable.dtype.is_floating and not all(
                self._close(values[0], v) for v in values[1:]
            ):
                raise _Unequal(f"what the step assigns to {variable.name.removesuffix(':0')}")
        self.learn_merging(strict=False)
        return self._with_metrics(whole, parts)

    def learn_merging(self, strict: bool) -> None:
        one, other = self._parts
        self._metrics.learn(lambda *rows: self._run(*rows).metrics, one, other, strict)

    def sum(self, flat: Any) -> Any:
        return tf.ensure_shape(self._replayed(partial(np.sum, axis=0), flat), flat.shape)

    def gather(self, rows: Any) -> Any:
        return tf.ensure_shape(self._replayed(np.concatenate, rows), [None, *rows.shape[1:]])

    def _replayed(self, combine: Callable[[list[Array]], Array], tensor: Any) -> Any:
        place = next(self._places)

        def exchange(values: Array) -> Array:
            sent = self._sent.setdefault(place, {})
            sent[self._part] = values.copy()
            return combine([sent[part] for part in sorted(sent)])

        return tf.numpy_function(exchange, [tensor], tensor.dtype)

    def _trace(self, columns: dict[str, Any], share: Any, leads: Any) -> None:
        def observe(site: Site, title: str, tensor: Any) -> None:
            # Through Python, since the tensor may be inside a branch.
            self._titles[site] = title
            tf.numpy_function(lambda v: self._seen.update({site: np.array(v)}), [tensor], [])

        split = Split(self._step.plan, self, share, leads, columns[POSITION], observe)
        self._step.trace(columns, split, lambda *_: None)

    def _restore(self) -> None:
        for variable, value in zip(self._written, self._before, strict=True):
            variable.assign(value)

    def _run(self, *batches: slice, part: int | None = None) -> _Outcome:
        """One step for each batch. With no `part`, there is no other worker."""
        self._metrics.reset()
        self._seen, self._part = {}, part or 0
        for rows in batches:
            self._restore()
            self._sent = {} if part is None else self._sent
            share = 1.0 if part is None else self._shares[part]
            columns = tensors(take(self._batch, np.arange(rows_in(self._batch))[rows]))
            self._function(columns, np.float64(share), np.float64(not part))
        return _Outcome(self._seen, self._metrics.values(), [v.numpy() for v in self._written])

    def _run_parts(self) -> list[_Outcome]:
        """Each pass brings the exchanges one step further, as one may depend on another."""
        self._sent = {}
        for _ in range(_MOST_PASSES):
            before = {place: sent.get(1, ()) for place, sent in self._sent.items()}
            parts = [self._run(rows, part=n) for n, rows in enumerate(self._parts)]
            if all(
                np.array_equal(before.get(n, ()), sent.get(1, ())) for n, sent in self._sent.items()
            ):
                break
        return parts

    def _adds_up(
        self, site: Site, whole: _Outcome, parts: Sequence[_Outcome], undo: bool = False
    ) -> bool:
        if any(site not in part.seen for part in parts):
            return False
        values = [
            p.seen[site] / (s if undo else 1) for p, s in zip(parts, self._shares, strict=True)
        ]
        return self._close(whole.seen[site], values[0] + values[1], *values)

    def _corrected(
        self, plan: Plan, site: Site, whole: _Outcome, parts: Sequence[_Outcome]
    ) -> Plan:
        if (
            site[0] != "applied"
            and site not in plan.summed
            and self._adds_up(site, whole, parts, True)
        ):
            return replace(plan, summed=plan.summed | {site})
        # A loss can come out nearly the same on the parts, and its gradient not.
        suspects = {site} if site[0] == "loss" else {s for s in whole.seen if s[0] == "loss"}
        if suspects and site[0] in ("loss", "objective", "gradient"):
            return replace(plan, gathered=plan.gathered | suspects)
        raise _Unequal(self._titles[site])

    def _with_metrics(self, whole: _Outcome, parts: Sequence[_Outcome]) -> tuple[Plan, str]:
        plan, metrics = self._step.plan, self._metrics
        by_part = [part.metrics for part in parts]
        merged, weighted = metrics.merged(by_part), metrics.merged(by_part, self._shares)
        fits = [self._close(a, b) for a, b in zip(whole.metrics, merged, strict=True)]
        fits_weighted = [self._close(a, b) for a, b in zip(whole.metrics, weighted, strict=True)]
        unequal = [n for n, fit in enumerate(fits) if not fit]
        if odd := [n for n in unequal if not fits_weighted[n] or n in plan.per_step]:
            title = f"the metric {metrics.name_of(odd[0])!r}"
            if ("metrics", 0) in plan.gathered or not metrics.is_compiled(odd[0]):
                raise _Unequal(title)
            return replace(
                plan, gathered=plan.gathered | {("metrics", 0)}, per_step=frozenset()
            ), title
        # A total that is still zero fits either way, and goes with its count.
        owners = {metrics.name_of(n) for n in unequal}
        chosen = {n for n, fit in enumerate(fits_weighted) if fit and metrics.name_of(n) in owners}
        return replace(plan, per_step=plan.per_step | chosen), "a metric"

    def _close(self, one: Array, other: Array, *parts: Array) -> bool:
        # Rounding can tip a ReLU, which changes a few elements of a gradient a lot.
        return are_close(one, other, max(self._tolerance, 1e-3 * (one.size > 1)), *parts)


def _written_by(graph: Any) -> list[Any]:
    inner = {id(outer): tensor for outer, tensor in graph.captures}
    return [
        variable
        for variable in graph.variables
        if (handle := inner.get(id(variable.handle))) is not None
        and not _ONLY_READING.issuperset(op.type for op in handle.consumers())
    ]


@contextlib.contextmanager
def _without_chance(model: Any) -> Iterator[None]:
    def at_inference(layer: Any) -> Callable[..., Any]:
        call = layer.call
        return lambda *args, **kwargs: call(*args, **kwargs | {"training": False})

    normalizers = layers_of(model, keras.layers.BatchNormalization)
    with contextlib.ExitStack() as stack:
        # Rows of zeros would come out the same however the batch is split.
        for layer in layers_of(model, DynamicEmbedding):
            stack.enter_context(keras_internals.patched(layer, "min_count", 1))
        stack.enter_context(keras_internals.calling(normalizers, at_inference))
        stack.enter_context(tf_internals.replacing(_constant_draw))
        yield


def _constant_draw(kind: str, inputs: Sequence[Any], output: Any) -> Any:
    if kind.endswith("Shuffle"):
        return tf.identity(inputs[0])
    if kind.endswith("Multinomial"):
        return tf.zeros_like(output)
    if not _DRAW.fullmatch(kind) or "Get" in kind:
        return None
    if output.dtype.is_floating:
        return tf.zeros_like(output) + _DRAWN
    # The last two inputs of a draw of integers are its bounds.
    return tf.zeros_like(output) + (inputs[-2] if "Int" in kind and "Full" not in kind else 1)

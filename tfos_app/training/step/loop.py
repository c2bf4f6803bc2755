"""The inner loop: many steps in one call into the graph.

Where the node has one core, the graph runs on one thread. TensorFlow's usual executor hands each
operation to a pool, which there gains nothing and costs a third of a small model's step. But only
that executor can run a lowered loop, and only in such a loop does TensorFlow use oneDNN's kernels.
"""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tfos_app.data.columns import Array, Batch
from tfos_app.errors import SpecError
from tfos_app.models.embeddings.hollow import hollow_among, setting
from tfos_app.models.embeddings.lookup import FETCH_LATE
from tfos_app.models.tensors import signature, slicer, tensors
from tfos_app.models.tf_internals import keeping_loops_whole, nodes_in
from tfos_app.training.step.fetching import Columns, Fetched, RowExchange, refresh
from tfos_app.training.step.split import POSITION, Peers, Plan, Split
from tfos_app.training.step.tracing import Handler, Step
from tfos_app.training.step.updates import Packed, Update, compiled

Following = Callable[[], Columns]
StepFunction = Callable[[Columns, Any, Following], Sequence[Any]]
"""Takes a batch, this worker's share of it and what gives the next. Returns the step's own logs."""

EXECUTOR = "SINGLE_THREADED_EXECUTOR"
_LOW_LEVEL_CONTROL_FLOW = {"Switch", "Merge", "Enter", "Exit", "NextIteration"}
# A branch or a call runs on the pool, whose only thread this executor would keep waiting for it.
_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
# Convolutions, pooling and attention take up to eight times as long without oneDNN.
_FASTER_IN_ONEDNN = re.compile(r"(Depthwise)?Conv\d.*|(Max|Avg)Pool.*|Einsum|BatchMatMul.*")


class Exchange(Peers, Protocol):
    """What a step asks of the other nodes. Every worker traces and runs these in the same order."""

    leads: bool
    """Whether it sends what only one of the workers that share an update may send."""
    rows: RowExchange

    def updater(self, index: int, update: Update, xla: bool) -> Callable[[Packed], object]:
        """The graph code for the step's `index`-th call of an optimizer."""

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Around the tracing of a step."""


class StepLoop:
    """Runs a step on consecutive slices of a block of rows."""

    def __init__(
        self,
        step: StepFunction,
        sample: Batch,
        log_names: Sequence[str] = (),
        for_onednn: bool = False,
    ) -> None:
        self._log_names = list(log_names)
        self._step = step
        indices = tf.TensorSpec([None], tf.int32)
        self._loop = GraphFunction(
            self._loop_in_graph,
            signature(sample),
            indices,
            indices,
            tf.TensorSpec([None], tf.float64),
            for_onednn=for_onednn,
        )

    def __call__(self, block: Batch, starts: Array, ends: Array, shares: Array) -> dict[str, float]:
        """The last step's logs, of those named."""
        bounds = (tf.constant(starts.astype(np.int32)), tf.constant(ends.astype(np.int32)))
        logs = self._loop(_on_device(tensors(block)), *bounds, tf.constant(shares))
        return dict(zip(self._log_names, logs.numpy().tolist(), strict=True))

    def _loop_in_graph(self, block: dict[str, Any], starts: Any, ends: Any, shares: Any) -> Any:
        slicers = {name: slicer(rows) for name, rows in block.items()}

        def batch(n: Any) -> Columns:
            start, end = tf.gather(starts, n), tf.gather(ends, n)  # indexing is five operations
            return {name: rows(start, end) for name, rows in slicers.items()}

        def body(n: Any, _: Any) -> tuple[Any, Any]:
            share = tf.gather(shares, n)
            logs = self._step(batch(n), share, lambda: batch(tf.minimum(n + 1, count - 1)))
            return n + 1, tf.stack(logs) if self._log_names else tf.zeros([0])

        count, start = tf.size(starts), (0, tf.zeros([len(self._log_names)]))
        return tf.while_loop(lambda n, _: n < count, body, start, parallel_iterations=1)[1]


def _on_device(block: dict[str, Any]) -> dict[str, Any]:
    """Left on the host, the whole block would be copied to the GPU for each step's slice of it."""
    if not (gpus := tf.config.list_logical_devices("GPU")):
        return block
    with tf.device(gpus[0].name):
        return {
            n: rows if rows.dtype == tf.string else tf.identity(rows) for n, rows in block.items()
        }


def step_function(step: Step, exchange: Exchange, xla: bool = False) -> StepFunction:
    """The model's own step, with the exchange where it calls its optimizer."""
    updaters = [_updater(step, exchange, n, xla) for n in range(len(step.updates))]

    def run(columns: Columns, share: Any, handle: Handler, fetch: Any) -> list[Any]:
        split = Split(step.plan, exchange, share, float(exchange.leads), columns.get(POSITION))
        with exchange.tracing(), setting(FETCH_LATE, exchange.rows.fetch_late):
            return step.trace(columns, split, handle, fetch)

    def fetched(columns: Columns, following: Following | None) -> Fetched:
        if not (following and step.lookups and exchange.rows.fetches_ahead):
            return step.fetched(exchange.rows, columns)
        later = Split(Plan(), exchange, tf.constant(1.0), 1.0).with_lengths(following())
        return step.fetched(exchange.rows, columns, later)

    def inline(columns: Columns, share: Any, following: Following | None = None) -> list[Any]:
        in_turn, fetch = iter(updaters), partial(fetched, following=following)
        logs = run(columns, share, lambda _, packed: next(in_turn)(packed), fetch)
        if next(in_turn, None):
            raise SpecError(
                "the training step calls its optimizer inside a tf.function that is no method of "
                "the model, where fit cannot reach it. Remove that decorator: the step is traced."
            )
        return logs

    @compiled
    def gradients(columns: Columns, share: Any, rows: Fetched) -> Packed:
        found: list[Packed] = []
        run(columns, share, lambda _, packed: found.append(packed), lambda _: rows)
        return found[0]

    def in_two_parts(columns: Columns, share: Any, following: Following | None = None) -> list[Any]:
        # XLA cannot compile the exchange, so it sits between two compiled functions.
        updaters[0](gradients(columns, share, fetched(columns, following)))
        return []

    return in_two_parts if xla else inline


def _updater(step: Step, exchange: Exchange, index: int, xla: bool) -> Callable[[Packed], object]:
    update = step.updates[index]
    apply_the_rest = exchange.updater(index, others := update.without_tables, xla)

    def apply(packed: Packed) -> None:
        gradients = update.unpack(packed)
        for matrix in hollow_among(update.dense):
            # Summed first, or an owner would hold a gradient of every worker at once.
            total = exchange.sum(tf.reshape(gradients[id(matrix)], [-1]))
            count = matrix.shape[0] if exchange.leads else 0
            rows = tf.range(count, dtype=tf.int64), tf.reshape(total, matrix.shape)[:count]
            exchange.rows.push(update.optimizer, [(matrix, *rows)])
        if tables := [(each, gradients[id(each)]) for each in hollow_among(update.sparse)]:
            exchange.rows.push(update.optimizer, [(v, g.indices, g.values) for v, g in tables])
        apply_the_rest(others.pack(gradients))
        if not step.is_stock:
            refresh(hollow_among(update.dense))  # it may go on to read them

    return apply if hollow_among(update.variables) else apply_the_rest


class GraphFunction:
    """`function`, traced once for `signature`."""

    def __init__(self, function: Any, *signature: Any, for_onednn: bool = False) -> None:
        self.on_one_thread = _has_one_core() and not for_onednn
        with keeping_loops_whole() if self.on_one_thread else contextlib.nullcontext():
            self._graph = tf.function(function, autograph=False).get_concrete_function(*signature)
        self.on_one_thread = self.on_one_thread and not _needs_usual_executor(self._graph)

    def __call__(self, *arguments: Any) -> Any:
        with tf.experimental.function_executor_type(EXECUTOR if self.on_one_thread else ""):
            return self._graph(*arguments)


def _has_one_core() -> bool:
    is_on_cpu = not tf.config.get_visible_devices("GPU")
    return is_on_cpu and os.environ.get("TF_NUM_INTRAOP_THREADS") == "1"


def gains_from_onednn(graph: Any) -> bool:
    return any(
        _FASTER_IN_ONEDNN.fullmatch(node.op)
        or (node.op == "MatMul" and node.attr["T"].type == tf.bfloat16.as_datatype_enum)
        for node in nodes_in(graph)
    )


def _needs_usual_executor(function: Any) -> bool:
    """A `tf.function` that was traced earlier keeps loops that only that executor runs."""
    return any(
        node.op in _LOW_LEVEL_CONTROL_FLOW | _BRANCHES
        or node.attr["_lower_using_switch_merge"].b
        or (node.op in _CALLS and not node.attr["_XlaMustCompile"].b)
        for node in nodes_in(function.graph)
    )

"""Runs any span of an epoch's steps on one worker, in training or in validation."""

import time
from collections.abc import Generator
from dataclasses import dataclass, replace

import keras
import numpy as np

from tfos_app.cluster.node.client import ControllerClient
from tfos_app.data.columns import Array, Batch
from tfos_app.data.feed.order import Schedule
from tfos_app.data.feed.shard import Shard
from tfos_app.models import keras_internals
from tfos_app.models.keras_internals import layers_of
from tfos_app.models.state import preserving
from tfos_app.models.tensors import signature
from tfos_app.training.batches import BatchSource, Chunk
from tfos_app.training.exchange.all_reduce import AllReduce
from tfos_app.training.exchange.transport import Alone
from tfos_app.training.step.loop import StepLoop, gains_from_onednn, step_function
from tfos_app.training.step.split import POSITION
from tfos_app.training.step.timing import FOR_DATA
from tfos_app.training.step.tracing import Step


@dataclass
class Stepper:
    step: Step
    source: BatchSource
    schedule: Schedule
    exchange: AllReduce
    uses_xla: bool = False

    def __post_init__(self) -> None:
        self._function = step_function(self.step, self.exchange, self.uses_xla)
        self._trace()
        self._chunks: Generator[Chunk, None, None] | None = None
        self._chunk = Chunk(0, 0, {})
        self._last_span = (0, 0, 0)
        self.last_logs: dict[str, float] = {}
        self.last_rows = 0
        model = self.step.model
        plain = [n for n in layers_of(model, keras.layers.BatchNormalization) if not n.synchronized]
        statistics = [v for layer in plain for v in keras_internals.own_statistics(layer)]
        self._unmoved_when_idle = statistics + model.metrics_variables

    def run(self, epoch: int, first: int, last: int, controller: ControllerClient) -> None:
        if (epoch, first) != (self._last_span[0], self._last_span[2]):
            self.rest()
        self._last_span = (epoch, first, last)
        while first < last:
            steps = np.arange(first, first := min(last, self._chunk_at(epoch, first).last))
            has_rows = self.schedule.fractions(steps) > 0
            if not self.schedule.in_lockstep:
                # The others are other workers' turns.
                steps, has_rows = steps[has_rows], has_rows[has_rows]
            for span in filter(len, np.split(steps, np.flatnonzero(np.diff(has_rows)) + 1)):
                if self.schedule.fractions(span[:1])[0]:
                    self._run_with_rows(span, controller)
                else:
                    self._run_idle(len(span), controller)

    def rest(self) -> None:
        """Stops preparing batches, so that other code has the random generators to itself."""
        if self._chunks:
            self._chunks.close()
        self._chunks, self._chunk = None, Chunk(0, 0, {})

    def go_on_with(self, shard: Shard) -> None:
        """With more waves. All workers do so at one step, since they may have to trace again."""
        self.rest()
        before, self.source = self.source.sample, self.source.on(shard)
        self.schedule = self.source.schedule
        if signature(before) != signature(self.source.sample):
            # Lists may turn out to differ in length, and then every batch has another shape.
            if self.uses_xla and not all(
                type(v) is np.ndarray for v in self.source.sample.values()
            ):
                self.uses_xla, self._function = False, step_function(self.step, self.exchange)
            self._trace()

    def raise_what_xla_hid(self, controller: ControllerClient) -> None:
        """Where TensorFlow refuses a label, XLA gives NaN. So the last steps run without it."""
        self.rest()
        if self.uses_xla:
            plain = replace(self, exchange=AllReduce(Alone()), uses_xla=False)
            plain.run(*self._last_span, controller)
            plain.rest()

    def _trace(self) -> None:
        self._stand_in = self._numbered(self.source.sample, np.zeros(1, np.int64))
        for_onednn = not self.uses_xla and gains_from_onednn(self.step.graph)
        self.loop = StepLoop(self._function, self._stand_in, self.step.own_logs, for_onednn)

    def _chunk_at(self, epoch: int, step: int) -> Chunk:
        if step >= self._chunk.last:
            began = time.perf_counter()
            self._chunks = self._chunks or self.source.chunks(self.schedule, epoch, step)
            self._chunk = next(self._chunks)
            FOR_DATA.seconds += time.perf_counter() - began
        return self._chunk

    def _run_with_rows(self, steps: Array, controller: ControllerClient) -> None:
        offsets, lanes = self.schedule.offsets, self.schedule.lanes
        starts, ends, origin = offsets(steps), offsets(steps + 1), offsets(self._chunk.first)
        self.last_rows = int(ends[-1] - starts[-1])
        rows = slice(starts[0] - origin, ends[-1] - origin)
        block = {name: values[rows] for name, values in self._chunk.block.items()}
        if self.step.plan.gathered:
            block = self._numbered(block, lanes.places_of(np.arange(starts[0], ends[-1])))
        with controller.awaiting_peers():
            shares = self.schedule.fractions(steps)
            self.last_logs = self.loop(block, starts - starts[0], ends - starts[0], shares)

    def _run_idle(self, count: int, controller: ControllerClient) -> None:
        """The exchange is inside the step, so a worker with no rows runs it on a stand-in."""
        self.last_logs = {}
        with preserving(self._unmoved_when_idle), controller.awaiting_peers():
            self.loop(self._stand_in, np.zeros(count), np.ones(count), np.zeros(count))

    def _numbered(self, batch: Batch, positions: Array) -> Batch:
        return batch | {POSITION: positions} if self.step.plan.gathered else batch

"""The outer loop of a worker: epochs, rounds, callbacks and checkpoints."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from tfos_app.data.columns import Batch
from tfos_app.models.state import preserving
from tfos_app.training import divergence
from tfos_app.training.batches import plain_batches
from tfos_app.training.callbacks import Callbacks, LateParams
from tfos_app.training.checkpoints.manager import CheckpointManager, TrainState
from tfos_app.training.checkpoints.pace import Pace
from tfos_app.training.exchange.all_reduce import AllReduce
from tfos_app.training.recording.recorder import Recorder
from tfos_app.training.recording.reporter import Reporter
from tfos_app.training.rounds import (
    RoundDecision,
    RoundReport,
    Scores,
    average_statistics,
    combined,
    next_length,
)
from tfos_app.training.setup import Setup
from tfos_app.training.step import timing

Logs = dict[str, Any]


class Terminated(Exception):
    """Ends a worker after the checkpoint that a SIGTERM asked for."""


class Trainer:
    """All workers take the same path through this class, since each decision is agreed."""

    def __init__(
        self,
        setup: Setup,
        exchange: AllReduce,
        checkpoints: CheckpointManager,
        recorder: Recorder,
        position: TrainState,
        xla: bool,
    ) -> None:
        self._recorder = recorder
        checkpoints.writer.before_commit = recorder.await_files
        self._setup, self._exchange, self._checkpoints = setup, exchange, checkpoints
        self._config, self._model, self._state = setup.config, setup.model, setup.state
        self._controller, self._is_chief = setup.runtime.controller, setup.runtime.node.is_chief
        self._position, self._xla, self._tables = position, xla, setup.tables
        self._stepper = setup.stepper(exchange, xla)
        self._await_rows()
        self._callbacks = Callbacks(
            self._config.callbacks, self._model, self._is_chief, self._params()
        )
        self._hooks = self._callbacks.hooks
        self._reporter = Reporter(setup.runtime, self._config, position)
        self._is_stopped_by_caller = False
        self._round_length = 1
        self._pace = Pace(setup.config, setup.runtime.cluster, setup.is_replicated)
        self._terminating = False

    def train(self, callback_state: dict[str, Any] | None) -> None:
        self._model.stop_training = False
        self._require_finite_state()
        self._callbacks.begin(callback_state)
        self._reporter.training_began(self._model)
        self._exchange.publish()
        self._tables.publish()
        timing.restart()
        logs = {name: values[-1] for name, values in self._position.history.items()}
        # A run that was cut at max_steps still has its last epoch to close.
        while not self._position.is_finished(self._config) or self._has_open_epoch():
            logs = self._run_epoch()
        self._checkpoints.writer.flush()
        if isinstance(self._model.optimizer, keras.optimizers.Optimizer):
            self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
        self._tables.fill_watched()
        self._hooks.on_train_end(logs)
        self._require_finite_state()
        self._recorder.after_training()

    @property
    def _steps(self) -> int:
        """Of an epoch. Until the last wave is there, it is lower, and above the present step."""
        return self._stepper.schedule.steps

    @contextlib.contextmanager
    def _paused(self, *, changing: bool) -> Iterator[None]:
        with self._exchange.paused(changing=changing), self._tables.paused(changing=changing):
            yield

    def _await_rows(self) -> None:
        stepper, position = self._stepper, self._position
        while not (shard := stepper.source.shard).dataset.is_complete and (
            position.epoch or position.step >= self._steps
        ):
            began = time.perf_counter()
            stepper.go_on_with(shard.following())
            timing.FOR_DATA.seconds += time.perf_counter() - began

    def _params(self) -> Mapping[str, int]:
        known, source = {"verbose": 0, "epochs": self._config.epochs}, self._stepper.source
        if source.shard.dataset.is_complete:
            return known | {"steps": self._steps}
        return LateParams(known, lambda: source.on(source.shard.whole).schedule.steps)

    def _has_open_epoch(self) -> bool:
        return self._position.step > 0 and self._position.epoch < self._config.epochs

    def _run_epoch(self) -> Logs:
        self._begin_epoch()
        position, logs = self._position, None
        while logs is None or self._steps_left():
            logs = (decision := self._run_round()).logs
            self._controller.want_rows()
            self._await_rows()
            if self._model.stop_training:
                break
            if self._steps_left():
                self._recorder.within_epoch(logs)
            is_cut = position.step < self._steps and not self._steps_left()
            is_due = decision.checkpoint_due or decision.terminating
            if is_cut or (is_due and self._steps_left()):
                with self._pace.pausing(), self._paused(changing=False):
                    self._require_finite_state()
                    self._checkpoint()
                self._stop_if_terminating()
            elif decision.snapshot_due and self._steps_left():
                with self._pace.taking_a_snapshot():
                    extras = self._extras()
                    self._checkpoints.take_snapshot(position, extras, self._recorder.is_idle)
        return self._end_epoch(logs)

    def _begin_epoch(self) -> None:
        position = self._position
        # Callbacks are told again of an epoch that was interrupted, but must not act twice.
        kept = self._state.shared if position.begun else []
        if not position.step:
            self._state.metrics.reset()
        if self._callbacks.watch_epoch_starts:
            with self._paused(changing=not position.begun), preserving(kept):
                self._callbacks.begin_epoch(position.epoch, again=position.begun)
        position.begun = True
        self._reporter.epoch_began()
        self._agree_on_stopping()

    def _run_round(self) -> RoundDecision:
        position, watched = self._position, self._callbacks.watch_batches
        first, began = position.step, time.perf_counter()
        # Told to stop as the epoch began, Keras still takes one step.
        is_single = watched or self._model.stop_training
        count = min(self._steps_left(), self._one_step_each() if is_single else self._round_length)
        if watched and count:
            with self._paused(changing=True):
                self._hooks.on_train_batch_begin(first)
        if count:
            self._stepper.run(position.epoch, first, first + count, self._controller)
            self._tables.settle()
        position.step += count
        position.updates += count
        decision = self._end_round(count, began)
        self._end_if_diverged(divergence.in_logs(decision.logs))
        if watched and count:
            with self._paused(changing=True):
                self._hooks.on_train_batch_end(position.step - 1, dict(decision.logs))
            self._agree_on_stopping()
        return decision

    def _end_round(self, steps_run: int, began: float) -> RoundDecision:
        seconds = time.perf_counter() - began
        self._checkpoints.writer.raise_if_failed()
        offsets, step = self._stepper.schedule.offsets, self._position.step
        report = RoundReport(
            Scores(self._state.metrics.values(), self._stepper.last_logs, self._stepper.last_rows),
            timing.take_timings(int(offsets(step) - offsets(step - steps_run)), seconds),
            next_length(self._round_length, steps_run, seconds),
            self._controller.terminating,
        )
        decision = self._controller.decide(report, partial(self._decide, began))
        self._round_length, self._terminating = decision.round_length, decision.terminating
        self._reporter.round_ended(self._stepper.source.expected.steps, decision.logs)
        return decision

    def _decide(self, began: float, reports: list[RoundReport]) -> RoundDecision:
        self._recorder.count([report.timings for report in reports], time.perf_counter() - began)
        return RoundDecision(
            combined(
                self._state.metrics, self._setup.step.logs, [report.scores for report in reports]
            ),
            max(self._one_step_each(), min(report.round_length for report in reports)),
            self._pace.is_checkpoint_due(self._checkpoints.writer.last_commit_s)
            and self._has_all_rows(),
            self._pace.is_snapshot_due() and self._has_all_rows(),
            any(report.terminating for report in reports),
        )

    def _has_all_rows(self) -> bool:
        """A checkpoint names them all, and is not worth waiting for them. This reads the disk."""
        return self._stepper.source.shard.so_far().dataset.is_complete

    def _end_epoch(self, logs: Logs) -> Logs:
        self._stepper.rest()
        position, dataset = self._position, self._stepper.source.shard.whole.dataset
        self._warn_of_a_narrow_sample(dataset.early_rows)
        workers = self._setup.runtime.cluster.worker_count
        with self._paused(changing=self._callbacks.exist):
            average_statistics(self._state, self._controller, dataset.rows_by_worker(workers))
            self._require_finite_state()
            self._recorder.before_epoch_callbacks()
            logs = self._callbacks.end_epoch(position.epoch, logs | self._validate())
            self._recorder.after_epoch(logs)
            if self._callbacks.exist:
                self._require_finite_state()
            self._agree_on_stopping()
            self._report_epoch(logs)
            # The checkpoint at a cut stays the newest, so that a larger max_steps goes on there.
            is_cut = position.step < self._steps and not self._model.stop_training
            position.close_epoch(logs, self._config.epochs if self._model.stop_training else None)
            if not is_cut:
                # The owners store the rows, and so must have what a callback made of them.
                self._tables.publish(changing=self._callbacks.exist)
                self._checkpoint()
        self._stop_if_terminating()
        return logs

    def _report_epoch(self, logs: Logs) -> None:
        stops = self._reporter.epoch_ended(self._stepper.source.expected.steps, logs)
        if self._config.driver_callbacks and self._controller.from_chief(stops):
            self._is_stopped_by_caller = not self._model.stop_training
            self._model.stop_training = True

    def _warn_of_a_narrow_sample(self, early_rows: int) -> None:
        position = self._position
        if (
            self._is_chief
            and not position.epoch
            and 0 < position.step * self._config.batch_size <= early_rows
        ):
            self._controller.warn(
                f"Training ended within its first {early_rows:,} rows, which come from only some "
                "files. If those are sorted, the model may lack labels: train for more steps."
            )

    def _validate(self) -> Logs:
        validator = self._setup.validator
        if validator is None:
            return {}
        self._hooks.on_test_begin()
        own = validator.score(self._hooks if self._callbacks.watch_test_batches else None)
        logs = self._controller.decide(own, validator.logs)
        named = {f"val_{name}": value for name, value in logs.items()}
        # It would steer EarlyStopping, and ModelCheckpoint's choice of the best.
        self._end_if_diverged(divergence.in_logs(named))
        self._hooks.on_test_end(logs)
        return named

    def _require_finite_state(self) -> None:
        self._end_if_diverged(
            divergence.in_state(self._state, self._tables, self._controller, self._is_chief)
        )

    def _end_if_diverged(self, symptom: str | None) -> None:
        if symptom is None:
            return
        self._checkpoints.writer.flush()
        self._controller.barrier()
        self._stepper.raise_what_xla_hid(self._controller)
        position = self._position
        when = (
            f"in epoch {position.epoch + position.begun}" if position.updates else "before training"
        )
        raise divergence.explain(symptom, when, self._datasets(), self._controller)

    def _datasets(self) -> Iterator[tuple[str, Iterator[Batch]]]:
        validator = self._setup.validator
        for source in (self._stepper.source, *([validator.source] if validator else [])):
            made, shard = source.preparation, replace(source.shard, convert=None)
            given = replace(made, shard=shard, preprocessed=None, augmented=None)
            yield f"the {shard.dataset.name} data", plain_batches(given)
            if made.preprocessed:
                yield "what preprocess returns", plain_batches(made)

    def _checkpoint(self) -> None:
        self._checkpoints.save(self._position, self._extras())
        self._pace.note_checkpoint()

    def _extras(self) -> dict[str, Any]:
        return {
            "callbacks": self._callbacks.state(),
            "records": self._recorder.state(),
            "xla": self._xla,
            "stopped_by_caller": self._is_stopped_by_caller,
        }

    def _stop_if_terminating(self) -> None:
        if self._terminating:
            self._checkpoints.writer.flush()
            self._controller.barrier()
            raise Terminated

    def _agree_on_stopping(self) -> None:
        if self._callbacks.exist:
            self._model.stop_training = self._controller.decide(
                bool(self._model.stop_training), any
            )

    def _steps_left(self) -> int:
        in_epoch, limit = self._steps - self._position.step, self._config.max_steps
        return in_epoch if limit is None else max(0, min(in_epoch, limit - self._position.updates))

    def _one_step_each(self) -> int:
        return 1 if self._config.sync else self._setup.runtime.cluster.worker_count

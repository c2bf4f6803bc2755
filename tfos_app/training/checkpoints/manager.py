"""What a checkpoint holds, whether a call may resume from it, and how a worker does.

The chief chooses the checkpoint and judges the call, so all workers resume from the same state or
none does. The keys of a checkpoint and the fields of `TrainState` are a stored format.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from tfos_app.cluster.node.runtime import TRAINING_DATA, Runtime
from tfos_app.data.feed.shard import Dataset
from tfos_app.errors import SpecError
from tfos_app.models.saving.stored import is_finite
from tfos_app.models.state import ModelState, assign, values_of
from tfos_app.runs.checkpoints import Checkpoints, name_of
from tfos_app.training.checkpoints import snapshots
from tfos_app.training.checkpoints.fingerprint import Fingerprint
from tfos_app.training.checkpoints.tables import TableCheckpoints, with_tables
from tfos_app.training.checkpoints.writer import CheckpointWriter
from tfos_app.training.config import FitConfig
from tfos_app.training.embeddings.shared import SharedTables


@dataclass
class TrainState:
    epoch: int = 0
    step: int = 0
    """Within the epoch."""
    begun: bool = False
    updates: int = 0
    history: dict[str, list[Any]] = field(default_factory=dict)
    stopped_under: int | None = None
    """The `epochs` of the call that a callback stopped. Only a larger value goes on."""

    def is_finished(self, config: FitConfig) -> bool:
        return (
            self.epoch >= config.epochs
            or (config.max_steps is not None and self.updates >= config.max_steps)
            or (self.stopped_under is not None and config.epochs <= self.stopped_under)
        )

    def excess(self, config: FitConfig) -> str | None:
        """How the run has gone beyond what `config` asks for."""
        if (begun := self.epoch + (self.step > 0)) > config.epochs:
            return f"{begun} epochs behind it, more than epochs={config.epochs}"
        if config.max_steps is not None and self.updates > config.max_steps:
            return f"{self.updates} updates behind it, more than max_steps={config.max_steps}"
        return None

    def close_epoch(self, logs: dict[str, Any], stopped_under: int | None) -> None:
        for name, value in logs.items():
            self.history.setdefault(name, []).append(value)
        self.epoch, self.step, self.begun = self.epoch + 1, 0, False
        self.stopped_under = stopped_under


class CheckpointManager:
    def __init__(
        self,
        config: FitConfig,
        runtime: Runtime,
        call: Fingerprint | None,
        state: ModelState,
        tables: SharedTables,
    ) -> None:
        """Only the chief has the `call`'s fingerprint."""
        self._config, self._call, self._state, self._tables = config, call, state, tables
        self._runtime, self._controller = runtime, runtime.controller
        self._checkpoints = Checkpoints(runtime.folder, runtime.scratch)
        self._layout = {"workers": runtime.cluster.worker_count, "sync": config.sync}
        self._stored_tables = TableCheckpoints(tables, state)
        self.writer = CheckpointWriter(
            runtime, config.keep_checkpoints, self._stored_tables.await_uploads
        )

    @property
    def _rows(self) -> Dataset:
        """Waits for the last of them."""
        return self._runtime.shards[TRAINING_DATA].whole.dataset

    @property
    def _order(self) -> dict[str, Any]:
        """Two runs with the same one have the same batches."""
        rows = self._rows
        return {"places": rows.order_sum, "sync": self._config.sync, **asdict(rows.geometry)}

    def latest(self) -> dict[str, Any] | None:
        """The chief chooses, so that all workers resume from the same one."""
        found, held = None, self._held(self._runtime.memos)
        self._runtime.survivor.snapshot = None
        if self._runtime.node.is_chief:
            with self._controller.under_storage_deadline():
                is_newest = held and self._checkpoints.committed()[-1:] == [held[0]]
                newest = partial(self._checkpoints.newest, self._controller.warn, self._load_rows)
                found = held if is_newest else newest()
        name = self._controller.from_chief(found[0] if found else None)
        if name is None:
            return None
        found = held if held and held[0] == name else found
        with self._controller.under_storage_deadline():
            saved = found[1] if found else self._checkpoints.read(self._checkpoints.uri(name))
        if saved.get("stopped_by_caller") and self._has_other_driver_callbacks(saved):
            saved["position"]["stopped_under"] = None
        if self._call:
            self._require_resumable(self._call.with_rows(self._rows), saved)
        self._controller.barrier()
        return dict(saved)

    def _held(self, memos: Mapping[str, bytes]) -> tuple[str, dict[str, Any]] | None:
        """This process's snapshot as a checkpoint, with its name."""
        snapshot = self._runtime.survivor.snapshot
        saved = snapshot and snapshot.checkpoint(memos)
        return (name_of(saved["position"]["updates"]), saved) if saved else None

    def _has_other_driver_callbacks(self, saved: dict[str, Any]) -> bool:
        return saved.get("driver_callbacks") != self._config.driver_callbacks

    def _load_rows(self, saved: dict[str, Any]) -> None:
        if self._stored_tables.fit_the_owners(saved):
            self._stored_tables.load(saved)
        else:
            self._checkpoints.verify_rows(saved)

    def _require_resumable(self, call: Fingerprint, saved: dict[str, Any]) -> None:
        config, runtime, position = self._config, self._runtime, TrainState(**saved["position"])
        if not _is_finite(saved):
            raise SpecError(
                f"the run in {runtime.folder.uri} diverged: its newest checkpoint holds NaN or "
                "infinity. Choose another run_dir."
            )
        # A restart runs the very same code, even if that reads the time or the host's name.
        is_restart = runtime.attempt > 1 and saved.get("lease") == runtime.lease_uri
        edits = call.edits_since(saved, position.is_finished(config), is_restart)
        may_stop_sooner = config.driver_callbacks and self._has_other_driver_callbacks(saved)
        if may_stop_sooner and position.is_finished(config):
            edits = chain(edits, ["other driver_callbacks, and these might have stopped it sooner"])
        if edit := next(edits, None) or position.excess(config):
            raise SpecError(
                f"{runtime.folder.uri} holds a run with {edit}. Choose another run_dir, or set "
                'this run aside with resume="restart". To go on from its weights, also pass this '
                "folder as initial_weights."
            )

    def restore(self, saved: dict[str, Any]) -> TrainState:
        position, rank, state = TrainState(**saved["position"]), self._runtime.rank, self._state
        self._tables.begin(are_loaded := self._stored_tables.fit_the_owners(saved))
        if are_loaded:
            self._stored_tables.go_on_from(saved)
        else:
            # In format 1, or in another mode, other tables were among the weights.
            saved = with_tables(saved, self._checkpoints, self._runtime)
        state.load_weights(saved["weights"])
        assign(state.optimizer, saved["optimizer"])
        same_layout = saved["layout"] == self._layout
        own = saved["workers"][rank if same_layout else 0]
        assign(state.statistics, own["statistics"])
        assign(state.seeds, own["seeds"])
        if not same_layout:
            state.spread_seeds(rank)
        is_open = position.step and not position.is_finished(self._config)
        if is_open and saved.get("order") != self._order:
            position.step = 0
            if self._runtime.node.is_chief:
                self._controller.warn(
                    f"The order of the rows has changed, so epoch {position.epoch + 1} starts "
                    "again. It depends on the release, the mode and the files, and in asynchronous "
                    "training on the number of workers."
                )
        metrics = state.metrics
        if [v.shape for v in own["metrics"]] == [tuple(v.shape) for v in metrics.variables]:
            if same_layout:
                assign(metrics.variables, own["metrics"])
            elif rank:
                metrics.reset()
            else:
                assign(metrics.variables, metrics.merged([w["metrics"] for w in saved["workers"]]))
        return position

    def save(self, position: TrainState, extras: dict[str, Any]) -> None:
        """Every worker calls this."""
        if rest := self._all_but_arrays(position, extras):
            if self._stored_tables.exist:
                self.writer.flush()  # this one builds on the last, which must not be passed over
            tables = self._stored_tables.store(name_of(position.updates))
            self.writer.submit(rest | snapshots.arrays_of(self._state) | {"tables": tables})
        if self._stored_tables.exist:
            self._controller.barrier()  # no row may change until every owner has stored its own

    def take_snapshot(self, position: TrainState, extras: dict[str, Any], is_idle: bool) -> None:
        """Every worker calls this. `is_idle` says that the callbacks' files are uploaded."""
        rest = self._all_but_arrays(position, extras | {"tables": None})
        rest = rest if is_idle and self.writer.is_idle else None
        snapshots.take(self._runtime, self._state, position.updates, extras["callbacks"], rest)

    def rescue(self, memos: Mapping[str, bytes]) -> bool:
        """After a loss, on one worker: ends its uploads, and commits its snapshot if newer."""
        with self._controller.under_storage_deadline():
            self.writer.flush()
            self.writer.before_commit()
            held = self._held(memos)
            if held and [held[0]] > self._checkpoints.committed()[-1:] and _is_finite(held[1]):
                self.writer.submit(held[1])
                self.writer.flush()
                self._controller.inform(f"{self._runtime.node.name} has rescued {held[0]}")
            return bool(self._checkpoints.committed())

    def _all_but_arrays(
        self, position: TrainState, extras: dict[str, Any]
    ) -> dict[str, Any] | None:
        """On the chief. Every worker calls this."""
        state = self._state
        own = {"statistics": values_of(state.statistics), "seeds": values_of(state.seeds)}
        workers = self._controller.to_chief(own | {"metrics": state.metrics.values()})
        if not self._call:
            return None
        return {
            **asdict(self._call.with_rows(self._rows)),
            "lease": self._runtime.lease_uri,
            "driver_callbacks": self._config.driver_callbacks,
            "position": asdict(position),
            "layout": self._layout,
            "order": self._order,
            "workers": workers,
            **extras,
        }


def _is_finite(saved: dict[str, Any]) -> bool:
    statistics = (own["statistics"] for own in saved["workers"])
    arrays = chain(saved["weights"], saved["optimizer"], *statistics)
    return all(is_finite(each) for each in arrays if each is not None)

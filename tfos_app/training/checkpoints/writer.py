"""The chief's thread that commits checkpoints while training goes on."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tfos_app.cluster.node.runtime import Runtime
from tfos_app.runs.checkpoints import Checkpoints, name_of
from tfos_app.runs.lease import check_held
from tfos_app.storage.background import BackgroundThread

_METRICS_EVERY_S = 10


class CheckpointWriter:
    """Holds at most two snapshots: one on its way, and one that a newer one may replace."""

    def __init__(self, runtime: Runtime, keep: int, await_rows: Callable[[], None]) -> None:
        self._runtime, self._keep, self._await_rows = runtime, keep, await_rows
        self._checkpoints = Checkpoints(runtime.folder, runtime.scratch)
        self._thread = BackgroundThread("checkpoints")
        self._metrics_at = time.monotonic()
        self.before_commit: Callable[[], None] = lambda: None
        self.last_commit_s = 0.0

    def submit(self, snapshot: dict[str, Any]) -> None:
        if self._runtime.cluster.evaluator:
            self.flush()  # it is to score every epoch, so none may be passed over
        self.raise_if_failed()
        self._thread.submit(partial(self._commit, snapshot), key="newest")

    @property
    def is_idle(self) -> bool:
        return self._thread.wait(0)

    def raise_if_failed(self) -> None:
        self._thread.raise_if_failed()

    def flush(self) -> None:
        with self._runtime.controller.under_storage_deadline():
            self._thread.flush()

    def _commit(self, snapshot: dict[str, Any]) -> None:
        runtime, checkpoints, state = self._runtime, self._checkpoints, snapshot["position"]
        began = time.monotonic()
        self.before_commit()
        self._await_rows()
        checkpoints.commit(
            name_of(state["updates"]),
            snapshot,
            still_ours=lambda: check_held(runtime.folder, runtime.lease_uri),
        )
        checkpoints.prune(self._keep, checkpoints.unscored() if runtime.cluster.evaluator else ())
        self.last_commit_s = time.monotonic() - began
        if time.monotonic() - self._metrics_at > _METRICS_EVERY_S:
            runtime.folder.write_json(runtime.folder.metrics, state["history"])
            self._metrics_at = time.monotonic()

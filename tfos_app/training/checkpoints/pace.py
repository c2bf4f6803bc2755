"""When a checkpoint or a snapshot is due within an epoch: as often as that costs little."""

import contextlib
import math
import time
from collections.abc import Iterator

from tfos_app.spec import Cluster
from tfos_app.training.config import FitConfig

_CHECKPOINTS_FRACTION = 0.04
_SNAPSHOTS_FRACTION = 0.01
_SOONEST_SNAPSHOT_S = 2
# An elastic run expects losses, also of all its workers at once.
_SOONEST_IF_ELASTIC_S = 3
# With a ps or divided tables, no survivor holds the whole state.
_SOONEST_IF_DIVIDED_S = 30


class Pace:
    def __init__(self, config: FitConfig, cluster: Cluster, is_replicated: bool) -> None:
        self._latest_s, self._soonest_s = config.checkpoint_every_s, math.inf
        # The evaluator scores each one, and would fall behind.
        if not cluster.evaluator and (config.elastic_up_to or not is_replicated):
            is_elastic = bool(config.elastic_up_to)
            self._soonest_s = _SOONEST_IF_ELASTIC_S if is_elastic else _SOONEST_IF_DIVIDED_S
        self._takes_snapshots = is_replicated and cluster.worker_count > 1
        self._saved_at = self._copied_at = time.monotonic()
        self._pause_s = self._copy_s = 0.0

    def is_checkpoint_due(self, last_commit_s: float) -> bool:
        cheap_s = (self._pause_s + last_commit_s) / _CHECKPOINTS_FRACTION
        every_s = min(self._latest_s, max(self._soonest_s, cheap_s))
        return time.monotonic() - self._saved_at >= every_s

    def is_snapshot_due(self) -> bool:
        every_s = max(_SOONEST_SNAPSHOT_S, self._copy_s / _SNAPSHOTS_FRACTION)
        since_s = time.monotonic() - max(self._saved_at, self._copied_at)
        return self._takes_snapshots and since_s >= every_s

    def note_checkpoint(self) -> None:
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._pause_s = time.monotonic() - began

    @contextlib.contextmanager
    def taking_a_snapshot(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._copied_at = time.monotonic()
        self._copy_s = self._copied_at - began

"""When an elastic run changes its size.

An attempt has one size. To change it, the workers write a checkpoint and stop, and the next attempt
goes on from there. The batches do not depend on the size, so the result does not either.

`room` is how many workers the launcher says that it could run. Times are on the attempt's clock.
"""

from tfos_app.cluster.messages import Progress
from tfos_app.spec import Cluster

# Executors tend to arrive one after another, and each change costs a start.
_STEADY_S = 5.0
_LONGEST_WAIT_S = 60.0
# Slots that were given up get another try after this long, which may cost that wait again.
_NEXT_TRY_S = 1800.0


class Sizing:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._unusable = cluster, 0
        self.begin(cluster.worker_count)

    def begin(self, room: int) -> int:
        """The size of the next attempt."""
        self._size = self._possible = self._size_for(room)
        self._possible_since = 0.0
        self._first: tuple[float, float] | None = None
        self._last = (0.0, 0.0)
        """A time, and the fraction of the run that was done by then."""
        return self._size

    def note(self, now: float, progress: Progress) -> None:
        self._last = now, (progress.epoch + progress.step / progress.steps) / progress.epochs
        self._first = self._first or self._last

    def better_size(self, now: float, room: int | None) -> int | None:
        """It may be below the fewest, when an executor is about to go. Then the run has to wait."""
        if room is None:
            return None
        if room < self._size and (self._first or self._size > self._cluster.worker_count):
            return max(1, room)
        if self._first and now - self._first[0] > _NEXT_TRY_S:
            self._unusable = 0
        if (size := self._size_for(room)) != self._possible:
            self._possible, self._possible_since = size, now
        is_steady = size == self._cluster.most_workers or now - self._possible_since >= _STEADY_S
        return size if is_steady and self._pays(size) else None

    def size_after_waiting(self, seconds: float, room: int | None, missing: int) -> int | None:
        """For nodes that do not start. A slot may be taken, or on a host that Spark avoids."""
        is_late = seconds > min(_LONGEST_WAIT_S, self._cluster.timeouts.startup_s / 2)
        if room is None or not is_late or self._size == self._cluster.worker_count:
            return None
        size = max(self._cluster.worker_count, self._size - missing)
        self._unusable = max(self._unusable + 1, room - size)
        return size

    def _size_for(self, room: int) -> int:
        cluster = self._cluster
        return max(cluster.worker_count, min(cluster.most_workers, room - self._unusable))

    def _pays(self, size: int) -> bool:
        """Whether that many would save more time than this attempt took to start."""
        if not self._first or self._last[1] <= self._first[1]:
            return False
        (began, done_then), (now, done) = self._first, self._last
        left_s = (1 - done) * (now - began) / (done - done_then)
        return left_s * (1 - self._size / size) > began

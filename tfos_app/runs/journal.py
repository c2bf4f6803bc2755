"""What one call of `fit` or `run` has done so far, for `tfos status`."""

import time
from typing import Any

from tfos_app.errors import JobFailed, RootCause, SpecError

_LONGEST_ERROR = 2000


class Journal:
    """The controller writes it while another thread stores it, so entries are replaced whole."""

    def __init__(self) -> None:
        self._call: dict[str, Any] = {"state": "running", "started_at": time.time(), "error": None}
        self._attempts: list[dict[str, Any]] = []
        self.progress: dict[str, Any] | None = None
        """The chief's latest report."""

    def begin_attempt(self, name: str) -> None:
        """`name` begins the names of its logs."""
        attempt = {"name": name, "state": "running", "started_at": time.time(), "error": None}
        self._attempts.append(attempt)

    def fail_attempt(self, cause: RootCause) -> None:
        self._end_attempt(_state_after(cause), str(cause))

    def end(self, error: BaseException | None) -> None:
        state, text = self._outcome(error)
        self._end_attempt(state, text)
        self._call = self._call | _ending(state, text)

    def content(self) -> dict[str, Any]:
        return self._call | {"attempts": list(self._attempts), "progress": _plain(self.progress)}

    def _outcome(self, error: BaseException | None) -> tuple[str, str | None]:
        if error is None:
            return "finished", None
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, JobFailed):
            return _state_after(error.root_cause), text
        if isinstance(error, SpecError) and self.progress is None:
            return "refused", text
        return "failed" if isinstance(error, Exception) else "stopped", text

    def _end_attempt(self, state: str, error: str | None) -> None:
        if self._attempts and self._attempts[-1]["state"] == "running":
            self._attempts[-1] = self._attempts[-1] | _ending(state, error)


def _state_after(cause: RootCause) -> str:
    return "stopped" if cause.kind in ("terminated", "cancelled") else "failed"


def _ending(state: str, error: str | None) -> dict[str, Any]:
    if error and len(error) > _LONGEST_ERROR:
        error = f"{error[: _LONGEST_ERROR // 2]}\n...\n{error[-_LONGEST_ERROR // 2 :]}"
    return {"state": state, "ended_at": time.time(), "error": error}


def _plain(progress: dict[str, Any] | None) -> dict[str, Any] | None:
    if progress is None:
        return None
    logs = {name: value for name, value in progress["logs"].items() if isinstance(value, float)}
    counts = {name: int(progress[name]) for name in ("epochs", "step", "steps")}
    return {"epoch": int(progress["epoch"]) + 1, **counts, "logs": logs}

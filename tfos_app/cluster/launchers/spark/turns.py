"""The order in which the launches of one process get their task slots.

- Only the oldest launch that still lacks nodes asks Spark for any. So no two each hold some slots
  and wait for the rest.
- A launch behind others is not late, since those end by their own deadlines.
"""

import threading
import time

_changed = threading.Condition()
_turns: list["Turn"] = []


def is_any_waiting() -> bool:
    with _changed:
        return not all(each._is_formed for each in _turns)


class Turn:
    def __init__(self) -> None:
        self._is_formed = False
        with _changed:
            _turns.append(self)

    def wait(self) -> bool:
        """Until every older launch has its nodes. False if this one has ended meanwhile."""
        with _changed:
            _changed.wait_for(lambda: all(each._is_formed for each in self._older()))
            return self in _turns

    def waiting(self) -> float | None:
        """A value that keeps changing while an older launch may hold what this one needs."""
        with _changed:
            return time.monotonic() if self._older() and not self._is_formed else None

    def formed(self) -> None:
        with _changed:
            self._is_formed = True
            _changed.notify_all()

    def lacks_nodes(self) -> None:
        """Again, after a loss."""
        with _changed:
            self._is_formed = False

    def end(self) -> None:
        with _changed:
            if self in _turns:
                _turns.remove(self)
            _changed.notify_all()

    def _older(self) -> list["Turn"]:
        return _turns[: _turns.index(self)] if self in _turns else []

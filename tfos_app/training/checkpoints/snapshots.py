"""The state of a few seconds ago, kept in memory so that any surviving worker can commit it.

A snapshot is a checkpoint in two parts. Every worker copies the large arrays, which are the same on
all. The controller keeps the rest as a memo: the position, and each worker's own state.

- The memo is with the controller before any worker drops its last copy, and the one before it is
  still there. So every copy has its memo.
- None is taken while the chief is uploading, so that committing it needs nothing of the chief's.
"""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tfos_app.cluster.node.runtime import Runtime
from tfos_app.models.state import ModelState, values_held

# As large as the model, and every worker's EarlyStopping has them.
_LARGE = "best_weights"


@dataclass(frozen=True)
class Snapshot:
    subject: str
    stamp: tuple[int, int]
    """The attempt, and the number of updates."""
    arrays: dict[str, Any]
    best_weights: dict[str, Any]

    def checkpoint(self, memos: Mapping[str, bytes]) -> dict[str, Any] | None:
        stamp, rest = pickle.loads(memos[self.subject])
        if stamp != self.stamp:
            return None
        for key, weights in self.best_weights.items():
            rest["callbacks"][key][_LARGE] = weights
        return {**rest, **self.arrays}


def arrays_of(state: ModelState) -> dict[str, Any]:
    return {"weights": values_held(state.weights), "optimizer": values_held(state.optimizer)}


def take(
    runtime: Runtime,
    state: ModelState,
    updates: int,
    callbacks: dict[str, Any],
    rest: dict[str, Any] | None,
) -> None:
    """Every worker calls this. The chief has the `rest` of a checkpoint, or None to call it off."""
    survivor, stamp = runtime.survivor, (runtime.attempt, updates)
    last = survivor.snapshot and survivor.snapshot.subject
    subject = "snapshot b" if last == "snapshot a" else "snapshot a"
    stopping = {key: own for key, own in callbacks.items() if key.startswith("EarlyStopping")}
    if rest:
        small = callbacks | {key: own | {_LARGE: None} for key, own in stopping.items()}
        runtime.controller.remember(subject, (stamp, rest | {"callbacks": small}))
    if runtime.controller.from_chief(bool(rest)):
        survivor.snapshot = None  # so that there are never two
        best = {key: own[_LARGE] for key, own in stopping.items()}
        survivor.snapshot = Snapshot(subject, stamp, arrays_of(state), best)

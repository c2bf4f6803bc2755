"""One run of one contender: what it is given, what it returns, and its process's entry point.

This module runs in the peers' environment too, so it needs only the standard library.
"""

import importlib
import pickle
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / ".build"
WORKERS = 2
BATCH_SIZE = 200  # rows behind one weight update, over all the workers that share it
GOOD_ENOUGH = 0.965  # the accuracy that a whole job must reach
COPIES = 10  # of MNIST in the enlarged data set


@dataclass(frozen=True)
class Job:
    data: Path  # MNIST's gzipped IDX files
    records: Path  # the TFRecords made from them
    scratch: Path  # an empty folder on local disk, removed after the trial
    epochs: int
    network: str = "dense"
    store: str | None = None  # where the trials that stream have their run folder


@dataclass(frozen=True)
class Outcome:
    clock: list[float] | None = None  # wall time at the end of each epoch, if it trains
    rows_per_epoch: int = 0
    accuracy: float | None = None  # None where the trial checks its result in another way
    note: str = ""
    call_s: float | None = None  # the whole training call, start-up included
    rates: dict[str, float] = field(default_factory=dict)  # rows/s of other work than training
    peak_bytes: dict[str, int] = field(default_factory=dict)
    auc: float | None = None

    def __post_init__(self) -> None:
        if self.clock is None:
            return
        if len(self.clock) < 2 or any(a >= b for a, b in pairwise(self.clock)):
            raise ValueError(f"a steady state needs two or more rising times, not {self.clock}")

    @property
    def steady_s(self) -> float:
        # The first epoch pays for tracing, compiling and loading, so the clock starts at its end.
        return self.clock[-1] - self.clock[0]

    @property
    def last_epoch_s(self) -> float | None:
        return self.clock and self.clock[-1] - self.clock[-2]

    @property
    def rows_per_s(self) -> float | None:
        if self.clock is None:
            return None
        return self.rows_per_epoch * (len(self.clock) - 1) / self.steady_s

    @property
    def updates_per_s(self) -> float | None:
        return self.rows_per_s and self.rows_per_s / BATCH_SIZE

    def summary(self) -> str:
        figures = {"rows/s": self.rows_per_s, "s in all": self.call_s}
        figures |= {f"MiB ({part})": size / 2**20 for part, size in self.peak_bytes.items()}
        figures |= {f"rows/s ({work})": rate for work, rate in self.rates.items()}
        return ", ".join(f"{value:,.1f} {unit}" for unit, value in figures.items() if value)


def good_enough(outcome: Outcome) -> Outcome:
    if outcome.accuracy < GOOD_ENOUGH:
        raise RuntimeError(f"the model reached {outcome.accuracy:.2%}, not {GOOD_ENOUGH:.1%}")
    return outcome


def save(value: Any, path: Path) -> None:
    path.write_bytes(pickle.dumps(value))


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def main() -> None:
    """Call `module:function` on the job in a folder, and leave its result there."""
    entry, folder = sys.argv[1], Path(sys.argv[2])
    module, function = entry.split(":")
    result = getattr(importlib.import_module(module), function)(load(folder / "job"))
    save(result, folder / "result")


if __name__ == "__main__":
    main()

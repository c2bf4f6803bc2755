"""What to reserve, and how long to wait for it."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass, field, fields

from tfos_app.errors import SpecError


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SpecError(f"{name} must be a whole number, {least} or more; got {value!r}")


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise SpecError(f"{name} must be a number of seconds above 0; got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise SpecError(f"{name} must be True or False; got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """Deadlines in seconds. Each measures time without progress, never total time."""

    startup_s: float = 300
    """For executors to be granted, and for nodes to load their code and rows."""
    heartbeat_s: float = 60
    """For a sign of life from a node, an executor or the driver."""
    progress_s: float = 900
    """For some node to move on: a step, a batch or a line of output."""
    storage_s: float = 60
    """For a store that is down or full to come back."""
    grace_s: float = 25
    """For the checkpoint that follows a SIGTERM."""
    lease_s: float = 60
    """For the lock on a run folder to expire once its driver has died."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            check_seconds(f"Timeouts({setting.name}=...)", getattr(self, setting.name))


@dataclass(frozen=True)
class Spark:
    """Runs each node in a task of the active Spark session."""


@dataclass(frozen=True)
class Cluster:
    """The nodes to reserve.

    `gpus` is the number for each worker; None takes what Spark assigned. The first worker is
    always the chief, and `chief=True` gives it that role's name in `TF_CONFIG`. `network` is the
    interface name or subnet on which nodes are reached, and `ports` the range they listen in.
    """

    workers: int
    ps: int = 0
    evaluator: bool = False
    gpus: int | None = None
    launcher: Spark = field(default_factory=Spark)
    _: KW_ONLY
    chief: bool = False
    shared_memory: bool = True
    network: str | None = None
    ports: range | None = None
    timeouts: Timeouts = field(default_factory=Timeouts)

    def __post_init__(self) -> None:
        check_count("workers", self.workers, 1)
        check_count("ps", self.ps, 0)
        if self.gpus is not None:
            check_count("gpus", self.gpus, 0)
        for flag in ("evaluator", "chief", "shared_memory"):
            check_flag(flag, getattr(self, flag))
        _check_type("launcher", self.launcher, Spark, "Spark()")
        _check_type("timeouts", self.timeouts, Timeouts, "Timeouts(progress_s=3600)")
        if self.network is not None:
            _check_type("network", self.network, str, '"eth1" or "10.2.0.0/16"')
        if self.ports is not None:
            _check_type("ports", self.ports, range, "range(7000, 7100)")
            if not self.ports or min(self.ports) < 1 or max(self.ports) > 65535:
                raise SpecError(f"ports must hold ports from 1 to 65535; got {self.ports!r}")


def _check_type(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise SpecError(f"{name} must be a value such as {example}; got {value!r}")

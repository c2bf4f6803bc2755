"""Turning what was seen into a root cause, and judging whether a restart can help."""

import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tfos_app.cluster.controller.job import Job
from tfos_app.cluster.messages import Raised
from tfos_app.errors import RootCause
from tfos_app.spec import LauncherSpec

LOSSES = ("vanished", "frozen", "terminated", "resized")
_MOST_NAMES = 20
_PEER_LOSS = {"PeerLost", "UnavailableError", "CancelledError", "AbortedError"}
_WILL_REPEAT = {
    *("ArithmeticError", "AssertionError", "AttributeError", "ImportError", "LookupError"),
    *("NameError", "NotImplementedError", "RecursionError", "SyntaxError", "SystemExit"),
    *("TypeError", "ValueError", "FileNotFoundError", "PermissionError", "StorageRefused"),
    *("InvalidArgumentError", "UnimplementedError", "ResourceExhaustedError", "SpecError"),
}


@dataclass(frozen=True)
class Incident:
    cause: RootCause
    retryable: bool = True
    is_symptom: bool = False
    """Whether another node's failure would explain this one."""
    awaits_scheduler: bool = False
    """Whether the scheduler is likely to know more."""
    is_free: bool = False
    """Whether fresh processes get a try that uses up no restart."""


class AttemptFailed(Exception):
    def __init__(self, first: Incident, running: Iterable[str]) -> None:
        super().__init__(str(first.cause))
        self.cause = first.cause
        self.retryable, self.is_free = first.retryable, first.is_free
        lost_a_peer = () if first.cause.kind == "diverged" else running
        self.stopped = [name for name in lost_a_peer if name != first.cause.node]


def raised(node: str, host: str, report: Raised) -> Incident:
    if "Terminated" in report.classes:
        return terminated(node, host, "after a checkpoint")
    if "Diverged" in report.classes:
        summary, _, advice = report.message.partition("\n")
        return Incident(RootCause("diverged", "training", "", f"diverged {summary}", advice), False)
    detail = report.traceback
    if "ModuleNotFoundError" in report.classes:
        detail += f"\nInstall the module in the Python that the nodes use on {host}."
    # TensorFlow passes on a peer's error in a user's collective, and ours from inside a graph.
    passed_on = "ollective ops is abort" in report.message or "PeerLost" in report.message
    is_symptom = passed_on or not _PEER_LOSS.isdisjoint(report.classes)
    return Incident(
        RootCause("raised", node, host, f"raised {report.classes[0]}", detail),
        retryable=is_symptom or _WILL_REPEAT.isdisjoint(report.classes),
        is_symptom=is_symptom,
    )


def exited(node: str, host: str, status: int, last_output: Iterable[str], job: Job) -> Incident:
    how = f"exit code {status}" if status >= 0 else f"killed by {_signal_name(-status)}"
    lines = [f"  | {line}" for line in last_output]
    if job.needs.fails_by_status and status > 0:
        return Incident(RootCause("raised", node, host, f"failed, {how}", "\n".join(lines)))
    if status == -signal.SIGKILL:
        lines.append(
            "The usual sender of SIGKILL is a memory limit. "
            f"{job.cluster.launcher._more_memory}, or lower batch_size."
        )
    return Incident(RootCause("vanished", node, host, f"vanished, {how}", "\n".join(lines)))


def disconnected(node: str, host: str, launcher: LauncherSpec) -> Incident:
    advice = (
        "What held it was killed, or the network failed. Was it a memory limit? "
        f"{launcher._more_memory}."
    )
    cause = RootCause("vanished", node, host, f"vanished with its {launcher._holder}", advice)
    return Incident(cause, awaits_scheduler=True)


def silent(node: str, host: str, seconds: float, holder: str | None) -> Incident:
    """`holder` is what holds the node, if that is silent too."""
    what = f"its {holder} is frozen or cut off" if holder else "its process is frozen"
    summary = f"no heartbeat for {seconds:g} s, so {what} (Timeouts(heartbeat_s=...))"
    return Incident(RootCause("frozen", node, host, summary))


def driver_paused(seconds: float) -> Incident:
    summary = f"silent for {seconds:.0f} s, so its nodes stopped (Timeouts(heartbeat_s=...))"
    return Incident(RootCause("frozen", "the driver", "", summary))


def stalled(node: str, host: str, seconds: float, setting: str, all_waiting: bool) -> Incident:
    summary = f"no progress for {seconds:g} s (Timeouts({setting}=...))"
    advice = (
        "Every node is inside a step or waiting for another. Check the network between the hosts, "
        "and any Python code that the model calls."
    )
    return Incident(RootCause("stalled", node, host, summary, advice if all_waiting else ""))


def slow_caller(seconds: float) -> Incident:
    summary = f"a callback ran for over {seconds:g} s (Timeouts(progress_s=...))"
    advice = "If it starts a Spark job, leave a task slot free for that."
    return Incident(RootCause("stalled", "the driver", "", summary, advice), retryable=False)


def terminated(node: str, host: str, when: str) -> Incident:
    return Incident(RootCause("terminated", node, host, f"stopped on SIGTERM, {when}"))


def resized(before: int, after: int) -> Incident:
    return Incident(RootCause("resized", "the cluster", "", f"from {before} workers to {after}"))


def cancelled(detail: str) -> Incident:
    return Incident(RootCause("cancelled", "the job", "", "cancelled", detail), retryable=False)


def lost() -> Incident:
    return Incident(RootCause("vanished", "a task", "", "lost by the scheduler"))


def with_detail(incident: Incident, text: str) -> Incident:
    detail = f"{text}\n{incident.cause.detail}".strip()
    return replace(incident, cause=replace(incident.cause, detail=detail))


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def main_thread(stacks: str) -> str:
    """Python's fault handler lists the main thread last."""
    return stacks.strip().rpartition("\n\n")[2]


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

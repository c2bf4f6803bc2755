"""What a job needs of its cluster. It is stated here once, and every layer obeys its own field."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Needs:
    name: str
    """For logs and errors."""
    run_folder: bool = False
    """Every node must see it and write to it. Otherwise only the driver does."""
    tensorflow: bool = False
    """Nodes import it while their rows arrive, and it must find their memory and GPUs."""
    preload: str | None = None
    """A function, as "module:name", that imports its code. Its nodes may then be forks."""
    few_arenas: bool = False
    """One for each core, as in malloc's arena of its own each thread would keep a few batches."""
    one_gpu: bool = False
    """A worker cannot use more."""
    free_port: bool = False
    """The agent lets go of the node's port, since the code may not bind as TensorFlow does."""
    own_server: bool = False
    """Its port is for a server of ours, which binds one address where TensorFlow's takes all."""
    reports_progress: bool = False
    """It counts its steps. For other code, using the processor is progress."""
    refuses_input: bool = False
    """Its SpecError or LaunchError is about the call, so the driver raises that as it is."""
    fails_by_status: bool = False
    """An exit code is how it raises, and no sign of a crash."""
    ps_returns: bool = False
    """Its servers end by themselves, once they hear that the workers have."""
    outlasts_losses: bool = False
    """When a node is lost, the others' agents may stay for the next attempt, with their rows."""
    clean_exit: bool = True
    """After a success, its processes may flush files, run exit hooks and end their threads."""
    on_sigterm: Literal["die", "checkpoint", "forward"] = "die"
    """The last two get `Timeouts.grace_s`. One that forwards the signal then returns as usual."""


FUNCTION = Needs(name="run", run_folder=True)
FIT = Needs(
    name="fit",
    run_folder=True,
    tensorflow=True,
    preload="tfos_app.training:preload",
    few_arenas=True,
    one_gpu=True,
    own_server=True,
    reports_progress=True,
    refuses_input=True,
    outlasts_losses=True,
    clean_exit=False,
    on_sigterm="checkpoint",
)
COMMANDS = Needs(
    name="the job file",
    free_port=True,
    refuses_input=True,
    fails_by_status=True,
    ps_returns=True,
    on_sigterm="forward",
)
COMPAT = Needs(name="the TensorFlowOnSpark program")

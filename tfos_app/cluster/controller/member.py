"""What the controller knows of one node in one attempt."""

from collections import deque
from dataclasses import dataclass, field

from tfos_app.cluster import messages
from tfos_app.cluster.channel import Outbox
from tfos_app.cluster.controller import causes
from tfos_app.cluster.controller.causes import Incident
from tfos_app.cluster.messages import AgentHello
from tfos_app.cluster.topology import Node
from tfos_app.spec import Cluster


@dataclass(eq=False)
class Member:
    node: Node
    hello: AgentHello | None = None
    agent: Outbox | None = None
    client: Outbox | None = None
    cached: messages.Cached | None = None
    ready: bool = False
    serving: bool = False
    value: bytes | None = None
    stacks: str | None = None
    active: bool = True
    has_survived: bool = False
    """Its agent comes from the last attempt."""
    is_reused: bool = False
    """So does its process."""
    is_interruptible: bool = False
    has_unwound: bool = False
    """Its function has ended through no fault of its own, and its process is fit for more."""
    rescued: messages.Rescued | None = None
    has_exited: bool = False
    got_sigterm: bool = False
    agent_heard_at: float = 0.0
    alive_at: float = 0.0
    busy_at: float = 0.0
    last_output: deque[str] = field(default_factory=lambda: deque(maxlen=20))

    @property
    def host(self) -> str:
        return self.hello.facts.name if self.hello else ""

    @property
    def is_done(self) -> bool:
        return self.value is not None or self.serving

    @property
    def is_prepared(self) -> bool:
        return self.ready and self.cached is not None

    @property
    def awaited_for(self) -> str:
        """Before the start."""
        if self.hello is None:
            return "not started"
        steps = {"loading code": not self.ready, "awaiting rows": self.cached is None}
        return " and ".join(step for step, is_open in steps.items() if is_open)

    def note(self, message: object) -> None:
        """What a message says of this node alone."""
        match message:
            case messages.Stacks(text):
                self.stacks = text
            case messages.Terminate():
                self.got_sigterm = True
            case messages.Interruptible():
                self.is_interruptible = True
            case messages.Rescued():
                self.rescued = message
            case messages.Returned(payload):
                self.value, self.is_interruptible = payload, False
            case messages.Serving():
                self.serving = True
            case messages.Exited():
                self.has_exited = True

    def tell_agent(self, message: object) -> None:
        if self.agent:
            self.agent.post(message)

    def tell_node(self, message: object) -> None:
        if self.client:
            self.client.post(message)

    def silence(self, now: float, cluster: Cluster) -> Incident | None:
        limit_s = cluster.timeouts.heartbeat_s
        if self.agent is None and (self.hello or not self.has_survived):
            return None
        if now - self.agent_heard_at > limit_s:
            return causes.silent(self.node.name, self.host, limit_s, cluster.launcher._holder)
        # A long call into C can hold up the node's beats; it then shows as processor time.
        is_silent = now - max(self.alive_at, self.busy_at) > limit_s
        # If its host froze, the agent's last beat may have come a little after the node's.
        if is_silent and now - self.agent_heard_at <= limit_s / 2:
            return causes.silent(self.node.name, self.host, limit_s, holder=None)
        return None

"""The controller's answer to each message. It never waits."""

import logging
from collections import deque
from dataclasses import replace
from typing import Any

from tfos_app.cluster import messages
from tfos_app.cluster.controller import causes
from tfos_app.cluster.controller.causes import Incident
from tfos_app.cluster.controller.console import Console
from tfos_app.cluster.controller.feed import Feed
from tfos_app.cluster.controller.member import Member
from tfos_app.cluster.controller.server import Clock, Closed, Event
from tfos_app.cluster.controller.sizing import Sizing
from tfos_app.cluster.topology import Node, endpoint, nodes_of
from tfos_app.errors import LaunchError, SpecError
from tfos_app.runs.lease import Lease
from tfos_app.system import host

_logger = logging.getLogger("tfos_app")


class Coordinator:
    def __init__(
        self,
        feed: Feed,
        sizing: Sizing,
        memos: dict[str, bytes],
        number: int,
        lease: Lease,
        console: Console,
        clock: Clock,
    ) -> None:
        """The first three last for all attempts."""
        self.memos = memos
        self.job = job = feed.job
        self.sizing = sizing
        self.resizing: Incident | None = None
        """Why the workers were told to checkpoint and stop, if no SIGTERM was the reason."""
        self.is_growing = False
        self.feed = feed
        self.number = number
        self.console = console
        self.clock = clock
        self.members = [Member(node) for node in nodes_of(job.cluster)]
        self.incidents: list[Incident] = []
        self.for_caller: deque[tuple[Member, messages.ForCaller]] = deque()
        self.is_formed = self.started = False
        self._rows_wanted = self._has_progressed = False
        self.moved_at = 0.0
        self.sigterm: tuple[str, str, float] | None = None
        """Who got the first one, on which host, and when."""
        self.ending = False
        self._by_node = {member.node: member for member in self.members}
        self._workers = self.members[: job.cluster.worker_count]
        self._code = messages.Code(job.function, lease.uri)
        self._journal = lease.journal
        self._driver = host.this_host()
        self._hellos: dict[Node, messages.AgentHello] = {}
        self._gathering: dict[bool, dict[Node, bytes]] = {True: {}, False: {}}

    @property
    def has_all_rows(self) -> bool:
        """And has started. No checkpoint is written before that."""
        held = (each for m in self.members if m.cached for each in m.cached.datasets.values())
        return self.started and all(dataset.is_complete for dataset in held)

    def handle(self, event: Event) -> None:
        member, message = self._by_node[event.node], event.message
        if isinstance(message, messages.AgentHello | messages.NodeHello):
            return self._welcome(member, event)
        # A task that Spark ran twice is left to wait until the attempt ends.
        if event.outbox not in (member.agent, member.client):
            return None
        if event.from_agent:
            member.agent_heard_at = self.clock.now
        else:
            member.alive_at = self.clock.now
        if not isinstance(message, messages.Beat) or message.moved:
            self.moved_at = self.clock.now
        member.note(message)
        if isinstance(message, messages.Raised):
            return self._raised(member, self.feed.with_row_named(message))
        if isinstance(message, messages.Notice):
            return self.console.warn(message.text)
        if isinstance(message, messages.Remark):
            return _logger.info("%s", message.text)
        self.feed.has_staged |= isinstance(message, messages.Staging)
        if isinstance(message, messages.Terminate):
            return self.terminate(member.node.name, member.host)
        return (self._from_agent if event.from_agent else self._from_node)(member, message)

    def terminate(self, who: str, place: str) -> None:
        if self.sigterm is None:
            self.sigterm = (who, place, self.clock.now)
            self._tell_nodes(messages.Terminate())

    def resize(self, size: int) -> None:
        if self.resizing or (size > len(self._workers) and not self.has_all_rows):
            return
        self.resizing = causes.resized(len(self._workers), size)
        self.is_growing = size > len(self._workers)
        if self.has_all_rows:
            self._tell_nodes(messages.Terminate())
        else:
            self.incidents.append(self.resizing)

    def _from_agent(self, member: Member, message: Any) -> None:
        name, cluster = member.node.name, self.job.cluster
        match message:
            case messages.Beat(active=True):
                member.busy_at = self.clock.now
                if self.started and not self.job.needs.reports_progress:
                    self.moved_at = self.clock.now
            case messages.Output(lines):
                member.busy_at = self.clock.now
                member.last_output.extend(lines)
                self.console.output(name, lines)
            case messages.Cached(datasets):
                member.cached = message
                self._note(
                    member, f"has its part of {sum(d.rows for d in datasets.values()):,} rows"
                )
                if all(reports := [each.cached for each in self.members]):
                    self.feed.note_cached([*filter(None, reports)])
                self._start_if_prepared()
            case messages.Exited(status) if member.value is None and not self.ending:
                output = member.last_output
                self.incidents.append(causes.exited(name, member.host, status, output, self.job))
            case Closed():
                member.agent = None
                if member.value is None and not self.ending:
                    self.incidents.append(causes.disconnected(name, member.host, cluster.launcher))

    def _from_node(self, member: Member, message: Any) -> None:
        match message:
            case messages.Beat(active=active):
                member.active = active
            case messages.Gather():
                self._gather(member, message)
            case messages.Progress():
                self._journal.progress, self._has_progressed = vars(message), True
                self.sizing.note(self.clock.now, message)
                self.console.progress(message)
            case messages.Memo(subject, payload):
                self.memos[subject] = payload
            case messages.ForCaller():
                self.for_caller.append((member, message))
            case messages.RowsWanted() if not self._rows_wanted:
                self._rows_wanted = True
                for each in self.members:
                    each.tell_agent(message)
            case messages.Ready():
                member.ready = True
                self._note(member, "has loaded its code")
                self._start_if_prepared()
            case messages.Returned() | messages.Serving():
                self._note_done(member)

    def _welcome(self, member: Member, event: Event) -> None:
        self.moved_at = self.clock.now
        if self.ending:
            event.outbox.hang_up()
        elif not event.from_agent and member.client is None:
            member.client = event.outbox
            member.client.post(self._code)
        elif event.from_agent and member.hello is None:
            member.hello = self._hellos[member.node] = event.message
            member.agent = event.outbox
            member.agent_heard_at = member.alive_at = self.clock.now
            self._note(member, f"has an agent on {member.host}")
            _check_host(event.message, self._driver, next(iter(self._hellos.values())).facts)
            if len(self._hellos) == len(self.members):
                self._form()

    def _form(self) -> None:
        _logger.info("All %d agents are there, after %.1f s", len(self.members), self.clock.now)
        self.is_formed = True
        assignments = dict(zip(self._by_node, self.feed.assignments(), strict=True))
        addresses = {
            node: (hello.address, hello.feed_port)
            for node, hello in self._hellos.items()
            if assignments[node]
        }
        for member in self.members:
            member.tell_agent(messages.Formed(addresses, assignments[member.node]))

    def _start_if_prepared(self) -> None:
        if self.ending or self.started or not all(member.is_prepared for member in self.members):
            return
        _logger.info("All nodes have their code and rows, after %.1f s", self.clock.now)
        self.started = True
        hellos = [self._hellos[member.node] for member in self.members]
        endpoints = {hello.node: endpoint(hello.address, hello.tensorflow_port) for hello in hellos}
        assert self.members[0].cached
        types = next((source.types for source in self.job.sources), None)
        self._tell_nodes(messages.Go(endpoints, self.members[0].cached.datasets, types, self.memos))

    def _gather(self, member: Member, message: messages.Gather) -> None:
        group = self._workers if message.workers_only else self.members
        arrived = self._gathering[message.workers_only]
        arrived[member.node] = message.payload
        if len(arrived) == len(group):
            payloads = [arrived.pop(each.node) for each in group]
            if message.route is messages.Route.FROM_CHIEF:
                del payloads[1:]
            for each in group:
                wanted = each.node.is_chief or message.route is not messages.Route.TO_CHIEF
                each.tell_node(messages.Gathered(payloads if wanted else []))

    def _note_done(self, member: Member) -> None:
        if member.node.is_worker and all(worker.is_done for worker in self._workers):
            self._tell_nodes(messages.WorkersDone())

    def _raised(self, member: Member, report: messages.Raised) -> None:
        incident = causes.raised(member.node.name, member.host, report)
        is_blameless = incident.is_symptom or incident.cause.kind == "terminated"
        member.is_interruptible = member.has_unwound = member.is_interruptible and is_blameless
        if self.ending:
            return
        if not (self._has_progressed or is_blameless) and any(m.is_reused for m in self.members):
            # The user's code may be unable to run twice in one process.
            incident = replace(incident, retryable=True, is_free=True)
        elif self.job.needs.refuses_input or not self.started:
            for refusal in (SpecError, LaunchError):
                if refusal.__name__ in report.classes:
                    raise refusal(report.message)
        self.incidents.append(incident)

    def _note(self, member: Member, step: str) -> None:
        _logger.debug("%s %s, after %.1f s", member.node.name, step, self.clock.now)

    def _tell_nodes(self, message: object) -> None:
        for member in self.members:
            member.tell_node(message)


def _check_host(
    newcomer: messages.AgentHello, driver: host.HostFacts, first: host.HostFacts
) -> None:
    """The first node is compared too, because the driver may have no TensorFlow."""
    facts = newcomer.facts
    problem = (
        host.unfit(facts)
        or host.mismatch(facts, driver, (facts.name, "the driver"))
        or host.mismatch(facts, first, (facts.name, first.name))
    )
    if problem:
        raise LaunchError(problem)

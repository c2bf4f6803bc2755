"""One attempt, and every deadline in it.

Time and events come only from the `ControllerServer`, so a test can script both. A deadline counts
time without progress, and the first failure that is not a symptom of another is the root cause.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from tfos_app.cluster import messages
from tfos_app.cluster.controller import causes
from tfos_app.cluster.controller.causes import AttemptFailed, Incident
from tfos_app.cluster.controller.coordinator import Coordinator
from tfos_app.cluster.controller.job import Caller
from tfos_app.cluster.controller.member import Member
from tfos_app.cluster.controller.server import ControllerServer
from tfos_app.cluster.controller.survivors import WIND_DOWN_S, Survivors, salvage
from tfos_app.cluster.launchers.base import Cancelled, Launch, Launcher, Lost
from tfos_app.errors import LaunchError, TfosError
from tfos_app.storage import settings
from tfos_app.storage.background import meanwhile
from tfos_app.system import network

_POLL_S = 0.05
# After a symptom, how long its cause gets to show up.
_SETTLE_S = 3.0
# How long a ps that has not returned may sit idle once the other nodes are done.
_IDLE_PS_S = 2.5
_STACKS_S = 3.0
_EXPLAIN_EVERY_S = 10.0
_logger = logging.getLogger("tfos_app")


def run_attempt(
    coordinator: Coordinator,
    server: ControllerServer,
    launcher: Launcher,
    survivors: Survivors,
    caller: Caller,
    sigterm: threading.Event,
) -> dict[str, bytes]:
    """The nodes' pickled return values, by name. It takes in the `survivors`, and may leave new."""
    job = coordinator.job
    bound, advertised = _driver_addresses(job.cluster.network, launcher)
    listener = network.bind(bound, job.cluster.ports)
    config = messages.AttemptConfig(
        controller=(advertised, listener.getsockname()[1]),
        secret=server.secret,
        cluster=job.cluster,
        attempt=coordinator.number,
        run_dir=job.folder.uri,
        staging=coordinator.feed.staging,
        needs=job.needs,
        stores=settings.current().with_timeout(job.cluster.timeouts.storage_s),
    )
    launch = None
    staying: list[Member] = []
    try:
        with server.listening(listener):
            launch = survivors.rejoin(config, coordinator.members) or launcher.start(config)
            _Supervisor(coordinator, server, launch, caller, config.beat_s, sigterm).run(staying)
    finally:
        if launch and staying:
            survivors.keep(staying, launch, server, config)
        else:
            server.hang_up()
            all_came = all(member.hello for member in coordinator.members)
            if launch:
                launch.close(wait_s=WIND_DOWN_S if all_came and coordinator.started else 0)
    return {m.node.name: m.value for m in coordinator.members if m.value is not None}


def _driver_addresses(chosen_network: str | None, launcher: Launcher) -> tuple[str, str]:
    if chosen_network:
        # A driver on an edge host may not be on the nodes' network.
        with contextlib.suppress(LaunchError):
            address = network.address_on(chosen_network)
            return address, address
    return launcher.driver_addresses()


class _Supervisor:
    def __init__(
        self,
        coordinator: Coordinator,
        server: ControllerServer,
        launch: Launch,
        caller: Caller,
        beat_s: float,
        sigterm: threading.Event,
    ) -> None:
        self._coordinator = coordinator
        self._members = coordinator.members
        self._clock = coordinator.clock
        self._cluster = coordinator.job.cluster
        self._needs = coordinator.job.needs
        self._timeouts = coordinator.job.cluster.timeouts
        self._server = server
        self._launch = launch
        self._caller = caller
        self._beat_s = beat_s
        self._sigterm = sigterm
        self._beat_at = self._explained_at = 0.0
        self._prepared: object = None
        self._is_formed = False

    def run(self, staying: list[Member]) -> None:
        """After a loss, it adds to `staying` the members whose agents it leaves running."""
        orderly = False
        try:
            self._pump(lambda: self._has_failed() or self._others_than_ps_are_done())
            self._await_ps()
            if self._needs.on_sigterm == "forward" and (sigterm := self._coordinator.sigterm):
                stopped = causes.terminated(*sigterm[:2], "which the commands got too")
                self._coordinator.incidents.append(stopped)
            if self._has_failed():
                failure = self._diagnose()
                if isinstance(failure, AttemptFailed) and not self._sigterm.is_set():
                    staying += salvage(self._coordinator, self._launch, failure.cause, self._pump)
                raise failure
            orderly = self._needs.clean_exit
        finally:
            self._stop_nodes([m for m in self._members if m not in staying], orderly)

    def _stop_nodes(self, members: Sequence[Member], orderly: bool) -> None:
        def have_hung_up() -> bool:
            heard = [member.agent_heard_at for member in members if member.agent]
            return all(self._clock.now - at > self._timeouts.heartbeat_s for at in heard)

        self._coordinator.ending = True
        wait_s = self._timeouts.grace_s if orderly else 0
        for member in members:
            exits = orderly and member.value is not None
            if exits:
                member.tell_node(messages.Exit())
            member.tell_agent(messages.Stop(wait_s if exits else 0))
        # Their last output arrives before they hang up.
        self._pump(have_hung_up, wait_s + WIND_DOWN_S)
        for member in members:
            if member.client:
                member.client.hang_up()  # which ends a node whose agent cannot

    def _pump(self, until: Callable[[], bool], at_most_s: float = float("inf")) -> None:
        deadline = self._clock.now + at_most_s
        while not until() and self._clock.now < deadline:
            event = self._server.next_event(_POLL_S)
            self._clock.tick()
            if event:
                self._coordinator.handle(event)
                self._pass_on()
            if self._clock.now - self._beat_at >= self._beat_s:
                self._beat_at = self._clock.now
                self._beat()
                if not (self._coordinator.ending or self._coordinator.incidents):
                    self._check_deadlines()

    def _beat(self) -> None:
        for member in self._members:
            member.tell_agent(messages.Beat())

    def _pass_on(self) -> None:
        coordinator = self._coordinator
        if coordinator.is_formed and not self._is_formed:
            self._is_formed = True
            self._launch.formed()
        while coordinator.for_caller and not (coordinator.ending or coordinator.incidents):
            member, message = coordinator.for_caller.popleft()
            answer = self._call_caller(message)
            if message.awaits_answer:
                member.tell_node(messages.Answer(answer))

    def _call_caller(self, message: messages.ForCaller) -> object:
        """When the beats end, the nodes do, which frees the slots that the caller may await."""
        limit_s = self._timeouts.progress_s
        deadline = time.monotonic() + limit_s

        def beat_until_the_deadline() -> None:
            if time.monotonic() < deadline:
                self._beat()

        try:
            with meanwhile(beat_until_the_deadline, self._beat_s):
                return self._caller(message)
        finally:
            self._clock.skip()
            if time.monotonic() > deadline:
                self._coordinator.incidents.append(causes.slow_caller(limit_s))

    def _has_failed(self) -> bool:
        return bool(self._coordinator.incidents or self._launch.failure())

    def _others_than_ps_are_done(self) -> bool:
        return all(
            m.is_done for m in self._members if self._needs.ps_returns or m.node.role != "ps"
        )

    def _await_ps(self) -> None:
        """A ps often blocks for ever in `server.join()`, so only a busy one is waited for."""
        since = self._clock.now

        def settled() -> bool:
            busy = [max(since, member.busy_at) for member in self._members if not member.is_done]
            return self._has_failed() or all(self._clock.now - at > _IDLE_PS_S for at in busy)

        self._pump(settled, self._timeouts.progress_s)
        for member in self._members:
            if not (member.is_done or self._has_failed()):
                self._coordinator.console.warn(
                    f"{member.node.name} had not returned when the workers were done, and was "
                    "stopped. If that is meant, have it call ctx.serve()."
                )

    def _check_deadlines(self) -> None:
        coordinator, now = self._coordinator, self._clock.now
        if self._sigterm.is_set():
            coordinator.terminate("the driver", "")
        running = [member for member in self._members if member.value is None]
        silences = (member.silence(now, self._cluster) for member in running)
        incident = self._sigterm_overdue() or next(filter(None, silences), None) or self._stall()
        if incident:
            coordinator.incidents.append(incident)
        elif size := coordinator.sizing.better_size(now, self._launch.room()):
            coordinator.resize(size)
        elif not coordinator.started and now - self._explained_at >= _EXPLAIN_EVERY_S:
            self._explained_at = now
            awaited = [f"{m.node.name} ({m.awaited_for})" for m in self._members if m.awaited_for]
            _logger.info("After %.0f s, waiting for %s", now, causes.listed(awaited))

    def _sigterm_overdue(self) -> Incident | None:
        if self._coordinator.sigterm is None:
            return None
        who, host, at = self._coordinator.sigterm
        if self._needs.on_sigterm == "die" or not self._coordinator.has_all_rows:
            return causes.terminated(who, host, "with nothing to checkpoint")
        if self._clock.now - at > self._timeouts.grace_s:
            return causes.terminated(
                who, host, "with no time to checkpoint (Timeouts(grace_s=...))"
            )
        return None

    def _stall(self) -> Incident | None:
        coordinator, now = self._coordinator, self._clock.now
        absent = [member.node for member in self._members if member.hello is None]
        if absent and (prepared := self._launch.preparation()) is not None:
            if prepared != self._prepared:
                self._prepared, coordinator.moved_at = prepared, now
            if now - coordinator.moved_at > self._timeouts.progress_s:
                raise LaunchError(
                    f"computing the data made no progress for {self._timeouts.progress_s:g} s. "
                    "Look for a stuck task in Spark's UI, or raise Timeouts(progress_s=...)."
                )
            return None
        if self._prepared is not None:
            self._prepared, coordinator.moved_at = None, now
        waited_s, room = now - coordinator.moved_at, self._launch.room()
        # Where all start together or not at all, it may be for want of one slot.
        missing = len(absent) if len(absent) < len(self._members) else 1
        if absent and (size := coordinator.sizing.size_after_waiting(waited_s, room, missing)):
            # This ends, as the size only falls until a cluster has trained.
            return replace(causes.resized(self._cluster.worker_count, size), is_free=True)
        limit_s = self._timeouts.progress_s if coordinator.started else self._timeouts.startup_s
        if now - coordinator.moved_at <= limit_s:
            return None
        if absent:
            raise LaunchError(
                f"{len(self._members)} nodes are needed, and {len(absent)} of them had not started "
                f"after {limit_s:g} s without progress. {self._launch.why_absent(absent)}, or "
                "raise Timeouts(startup_s=...)."
            )
        return self._blame_for_stall(limit_s)

    def _blame_for_stall(self, limit_s: float) -> Incident:
        """Names the first node that the others are waiting for."""
        started = self._coordinator.started
        running = [member for member in self._members if not member.is_done] or self._members
        suspects = [each for each in running if (each.active if started else not each.is_prepared)]
        blamed, setting = (suspects or running)[0], "progress_s" if started else "startup_s"
        return causes.stalled(blamed.node.name, blamed.host, limit_s, setting, not suspects)

    def _diagnose(self) -> Exception:
        incidents = self._coordinator.incidents
        self._pump(self._cause_is_clear, _SETTLE_S)
        failure = self._launch.failure()
        if isinstance(failure, TfosError) and not self._coordinator.started:
            return failure
        incident = min(incidents or [causes.lost()], key=lambda incident: incident.is_symptom)
        if isinstance(failure, Cancelled):
            incident = causes.cancelled(str(failure))
        elif incident.cause.kind != "raised" and self._was_paused():
            incident = causes.driver_paused(self._clock.last_pause_s)
        elif isinstance(failure, Lost) and (incident.awaits_scheduler or not incidents):
            # The first agent to go may be a bystander, whose task the scheduler ended.
            if lost := [member for member in self._members if member.node == failure.node]:
                incident = causes.disconnected(
                    lost[0].node.name, lost[0].host, self._cluster.launcher
                )
            incident = causes.with_detail(incident, f"The scheduler said: {failure}")
        if incident.cause.kind == "terminated" and self._coordinator.sigterm:
            who, host, _ = self._coordinator.sigterm
            incident = replace(incident, cause=replace(incident.cause, node=who, host=host))
        elif incident.cause.kind == "terminated" and self._coordinator.resizing:
            incident = self._coordinator.resizing
        elif incident.cause.kind in ("frozen", "stalled"):
            incident = self._with_stacks(incident)
        running = [m.node.name for m in self._members if m.hello and m.value is None]
        return AttemptFailed(incident, running)

    def _cause_is_clear(self) -> bool:
        incidents = self._coordinator.incidents
        if self._launch.failure():
            return bool(incidents) or isinstance(self._launch.failure(), TfosError | Cancelled)
        return any(not (each.is_symptom or each.awaits_scheduler) for each in incidents)

    def _was_paused(self) -> bool:
        recent = self._clock.now - self._clock.last_pause_at < 2 * _SETTLE_S
        # The agents count from our last beat, which came before the pause.
        return recent and self._clock.last_pause_s > self._timeouts.heartbeat_s - 2 * self._beat_s

    def _with_stacks(self, incident: Incident) -> Incident:
        """Every node's stacks go to the log, and the blamed node's into the error."""
        self._coordinator.ending = True
        asked = [member for member in self._members if member.agent]
        for member in asked:
            member.tell_agent(messages.DumpStacks())
        self._pump(lambda: all(member.stacks is not None for member in asked), _STACKS_S)
        for member in (member for member in asked if member.stacks):
            self._coordinator.console.record(f"Stacks of {member.node.name}:\n{member.stacks}")
            if member.node.name == incident.cause.node:
                incident = causes.with_detail(incident, causes.main_thread(member.stacks or ""))
        return incident

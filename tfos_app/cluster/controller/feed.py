"""The controller's part in the feed, over all attempts: who reads what, and what is staged."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tfos_app import storage
from tfos_app.cluster import messages
from tfos_app.cluster.controller.job import Job
from tfos_app.cluster.launchers.base import Payloads
from tfos_app.cluster.node.feeder import staging_of
from tfos_app.cluster.topology import EVALUATOR, Node, nodes_of, workers_of
from tfos_app.data.feed.shard import Dataset
from tfos_app.data.sources import Assignment, Source
from tfos_app.errors import TfosError
from tfos_app.runs.folder import RunFolder, fresh_name
from tfos_app.runs.lease import check_held

_logger = logging.getLogger("tfos_app")


class Feed:
    def __init__(self, job: Job) -> None:
        self.job = replace(job, sources=[_listed(each, job.folder) for each in job.sources])
        self.staging = storage.join(job.folder.staged_rows, fresh_name())
        self.has_staged = bool(job.uploads)
        self._kept: dict[str, Dataset] = {}
        """What an earlier attempt got from Spark, if it is all on the store."""
        self._kept_by: list[Node] = []
        self._held: Mapping[str, Dataset] = {}
        self._held_by: list[Node] = []
        self._places: Mapping[Node, Node] = {}
        # For another size Spark would plan the query again, and even a plain table may then differ.
        self._keeps = job.cluster.is_elastic or (
            job.max_restarts > 0 and _may_change(self._from_spark)
        )

    @property
    def _sources(self) -> dict[str, Source]:
        return {each.partitioner.dataset: each for each in self.job.sources}

    @property
    def _from_spark(self) -> list[Source]:
        return [] if self._kept else [s for s in self.job.sources if not s.is_files]

    def resize(self, workers: int) -> None:
        self.job = self.job.sized(workers)

    def payloads(self) -> Payloads | None:
        """What the next attempt needs from Spark."""
        if not self._from_spark:
            return None
        from tfos_app.spark.shuffle import ToTasks

        return ToTasks(self._from_spark)

    def take_over(self, places: Mapping[Node, Node]) -> bool:
        """Whether those survivors can stay, which they cannot if Spark has to bring rows.

        `places` has each one's new node, by its old one.
        """
        self._places = places
        if not all(self._is_whole(source) for source in self._from_spark):
            self._places = {}
        return bool(self._places)

    def assignments(self) -> list[list[Assignment]]:
        """For each node, by its position."""
        nodes, survivors = nodes_of(self.job.cluster), set(self._places.values())
        found: list[list[Assignment]] = [[] for _ in nodes]
        for name, source in self._sources.items():
            keep, is_whole = self._keeps and not source.is_files, self._is_whole(source)
            kept = self._kept.get(name) or (self._held[name] if is_whole else None)
            before = self._held_by if is_whole else self._kept_by
            staged = self._lost_workers if is_whole else before
            for position, assignment in source.assignments().items():
                own = replace(
                    assignment,
                    keep=keep,
                    kept=kept,
                    uses_own=is_whole and nodes[position] in survivors,
                    kept_in=self._passed_on(position, len(before), staged),
                )
                found[position].append(own)
        return found

    @property
    def _lost_workers(self) -> list[Node]:
        return [node for node in self._held_by if node not in self._places]

    def _is_whole(self, source: Source) -> bool:
        """Whether the store has all that the survivors lack. Size and rank fix a worker's rows."""
        is_kept = source.partitioner.dataset in self._kept
        has_workers = not self._lost_workers or (is_kept and self._kept_by == self._held_by)
        has_copy = not source.partitioner.copy_to or is_kept or EVALUATOR in self._places
        return bool(self._places) and has_workers and has_copy

    def _passed_on(self, position: int, before: int, staged: Sequence[Node]) -> list[str] | None:
        workers = self.job.cluster.worker_count
        if position >= workers or workers == before:
            return None
        return [staging_of(self.staging, node) for node in staged[position::workers]]

    def note_cached(self, reports: Sequence[messages.Cached]) -> None:
        """With every node's latest."""
        self._held, self._held_by = reports[0].datasets, workers_of(self.job.cluster)
        if self._keeps and self._from_spark and all(report.is_kept for report in reports):
            self._kept = {n: d for n, d in self._held.items() if not self._sources[n].is_files}
            self._kept_by = self._held_by

    def with_row_named(self, report: messages.Raised) -> messages.Raised:
        if report.row is None:
            return report
        function, dataset, origin = report.row
        note = f"\n{function} failed on {self._sources[dataset].place_of(origin)}."
        return replace(report, message=report.message + note, traceback=report.traceback + note)

    @contextlib.contextmanager
    def cleaning_up(self, lease_uri: str) -> Iterator[None]:
        """Removes the staged rows of this call, and those that a killed one has left."""
        folder = self.job.folder
        for name in folder.names_in(folder.staged_rows) if self._sources else ():
            if (uri := storage.join(folder.staged_rows, name)) != self.job.uploads:
                self.has_staged = True
                folder.remove(uri)
        try:
            yield
        finally:
            try:
                if self.has_staged:
                    check_held(folder, lease_uri)
                    folder.remove(folder.staged_rows)
            except TfosError as error:
                _logger.warning("The rows in %s were not removed: %s", self.staging, error)


def _listed(source: Source, folder: RunFolder) -> Source:
    if not source.is_files:
        return source
    _logger.info("Listing the files of %s", source.data)
    return folder.retry(f"listing {source.data}", source.listed)


def _may_change(sources: Sequence[Source]) -> bool:
    if not sources:
        return False
    from tfos_app.spark.internals import is_repeatable

    return not all(is_repeatable(source.data) for source in sources)

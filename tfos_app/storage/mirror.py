"""Copies what is new or changed in a tree to another, on any store. It never deletes."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tfos_app.errors import SpecError, StorageError
from tfos_app.storage import schemes, threads
from tfos_app.storage.deadlines import clock, with_retries
from tfos_app.storage.failures import StorageRefused
from tfos_app.storage.files import CHUNK_BYTES, copy_file, open_read
from tfos_app.storage.folders import find, make_dirs, walk
from tfos_app.storage.stores.base import Entry
from tfos_app.storage.uris import is_local, join, parent, split

# Each says that the files beside it are complete, so it is copied after them.
_MARKERS = ("_SUCCESS", "COMMITTED", "saved_model.pb", "result.json")
# Within a table. Readers skip folders such as `_temporary`.
_PART = re.compile(r"(([^._/][^/]*|_[^/=]*=[^/]*)/)*part-[^/]*")
# One second, and as much again for clocks that differ.
_SETTLING_S = 2


@dataclass(frozen=True)
class Pair:
    source: Entry
    target: str
    old: Entry | None
    """What is at the target now."""


@dataclass(frozen=True)
class Plan:
    files: list[Pair]
    empty_folders: list[str]


@dataclass(frozen=True)
class Mirror:
    at_once: int
    timeout_s: float
    dry_run: bool

    def plan(self, src: str, dst: str) -> Plan:
        """Lists both sides. Whatever cannot be copied safely is refused before any write."""
        _refuse_overlap(src, dst)
        sources = self._walk(src)
        if not sources:
            raise SpecError(f"{src} does not exist. Check the path.")
        existing = self._walk(dst)
        if not sources[src].is_dir and dst in existing and existing[dst].is_dir:
            raise SpecError(f"{src} is a file and {dst} is a folder. Add the file's name to it.")
        targets = {uri: join(dst, uri.removeprefix(src)) for uri in sources}
        pairs = [Pair(sources[uri], to, existing.get(to)) for uri, to in targets.items()]
        for pair in pairs:
            _refuse_special(pair.source)
            _refuse_clash(pair, dst)
        _refuse_older_parts(pairs, existing)
        filled = {parent(uri) for uri in sources}
        new_folders = [pair for pair in pairs if pair.source.is_dir and not pair.old]
        return Plan(
            [pair for pair in pairs if not pair.source.is_dir],
            [pair.target for pair in new_folders if pair.source.uri not in filled],
        )

    def carry_out(self, plan: Plan, report: Callable[[Pair, int], None]) -> list[Pair]:
        """Returns the files that it copied. `report` is told how far each one has come."""
        copied: set[str] = set()

        def update(pair: Pair) -> None:
            what = f"copying {pair.source.uri}"
            if with_retries(lambda: self._update(pair, report), what, self.timeout_s):
                copied.add(pair.target)
            report(pair, pair.source.size)

        def make(folder: str) -> None:
            with_retries(lambda: make_dirs(folder), f"making {folder}", self.timeout_s)

        if not self.dry_run:
            threads.for_each(make, plan.empty_folders, self.at_once)
            clock.sleep(max(map(_seconds_to_settle, plan.files), default=0))
        for are_markers in (False, True):
            due = [pair for pair in plan.files if (pair.source.name in _MARKERS) == are_markers]
            threads.for_each(update, due, self.at_once)
        return [pair for pair in plan.files if pair.target in copied]

    def _walk(self, uri: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for entry in with_retries(lambda: walk(uri), f"listing {uri}", self.timeout_s):
            if entries.setdefault(entry.uri, entry) is not entry:
                raise SpecError(f"{entry.uri} is both a file and a folder. Rename one of them.")
        return entries

    def _update(self, pair: Pair, report: Callable[[Pair, int], None]) -> bool:
        try:
            if _is_unchanged(pair):
                return False
            if not self.dry_run:
                # With the time from the listing, so that a later change shows at the next sync.
                copy_file(
                    pair.source.uri, pair.target, pair.source.modified_ms, partial(report, pair)
                )
        except FileNotFoundError as error:
            if find(pair.source.uri):
                raise StorageError(f"{error.filename} vanished while it was in use.") from None
            return False  # removed since the listing, as a live run's old checkpoints are
        return True


def _refuse_overlap(src: str, dst: str) -> None:
    first, second = sorted((_canonical(src), _canonical(dst)))
    if second.startswith(first):
        raise SpecError(f"{src} and {dst} overlap. Choose a destination outside the source.")


def _canonical(uri: str) -> str:
    real = os.path.realpath(uri) if is_local(uri) else uri
    return (real.replace("s3a", "s3", 1) if split(uri).scheme == "s3a" else real).rstrip("/") + "/"


def _refuse_clash(pair: Pair, dst: str) -> None:
    if pair.old and pair.old.is_dir != pair.source.is_dir:
        raise StorageRefused(
            f"Cannot copy {pair.source.uri} to {pair.target}: one is a file and the other a "
            "folder. Remove one of them, or choose another destination."
        )
    # A link to a file is replaced, but one to a folder would be written through.
    if pair.source.is_dir and pair.target != dst and is_local(dst) and os.path.islink(pair.target):
        is_inside = _canonical(pair.target).startswith(_canonical(dst))
        raise StorageRefused(
            f"Cannot copy into {pair.target}: it is a link to "
            f"{'another folder in' if is_inside else 'a place outside'} {dst}. "
            "Remove the link, or choose another destination."
        )


def _refuse_older_parts(pairs: list[Pair], existing: dict[str, Entry]) -> None:
    """An overwritten table's parts have new names, so its copy would hold both versions' rows."""
    targets = {pair.target for pair in pairs}
    tables = {parent(pair.target) for pair in pairs if pair.source.name == "_SUCCESS"}
    roots = [f"{table.rstrip('/')}/" for table in tables]
    for uri in (uri for uri in existing if uri not in targets):
        if any(uri.startswith(root) and _PART.fullmatch(uri, len(root)) for root in roots):
            raise SpecError(
                f"{uri} is no part of the table that would be copied there, so its rows would be "
                "read with the new ones. Remove the older copy, or choose another destination."
            )


def _refuse_special(source: Entry) -> None:
    path = source.uri
    if is_local(path) and os.path.exists(path) and not (source.is_dir or os.path.isfile(path)):
        raise StorageRefused(f"Cannot copy {path}: it is a pipe, socket or device. Move it away.")


def _seconds_to_settle(pair: Pair) -> float:
    """A time in whole seconds tells one version from the next only once that second is over."""
    modified_ms = pair.source.modified_ms
    if modified_ms is None or abs(age_s := clock.wall() - modified_ms / 1000) >= _SETTLING_S:
        return 0
    is_coarse = modified_ms % 1000 == 0 or schemes.call(
        "look at", pair.target, lambda store, _: store.stamps_whole_seconds
    )
    return _SETTLING_S - age_s if is_coarse else 0


def _is_unchanged(pair: Pair) -> bool:
    if pair.old is None or pair.old.size != pair.source.size:
        return False
    if (modified_ms := pair.source.modified_ms) is not None:
        stamp = schemes.call("look at", pair.target, lambda store, path: store.stamp(path))
        if stamp in (modified_ms, modified_ms // 1000 * 1000):
            return True
    return _have_same_content(pair.source.uri, pair.target)


def _have_same_content(first: str, second: str) -> bool:
    with open_read(first) as one, open_read(second) as other:
        while (chunk := one.read(CHUNK_BYTES)) == other.read(CHUNK_BYTES):
            if not chunk:
                return True
    return False

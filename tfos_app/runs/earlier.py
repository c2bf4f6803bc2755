"""Setting a folder's run aside, as a run folder of its own under `earlier-runs`.

Only the lease's holder does so. The manifest names the move before it begins, so the next holder
finishes one that was cut short. The leases stay, since their numbers are the lock, and the manifest
says with which one the present run began.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.runs.folder import FORMAT, OF_ONE_RUN, RunFolder, fresh_name
from tfos_app.runs.lease import all_leases

# What Keras puts in for a placeholder: an epoch, a batch or a metric.
_A_NUMBER = r" *[-+]?(?:\d[\d.,e+%-]*|nan|inf)"
_MOVE, _FIRST_LEASE = "setting_aside", "first_lease"


def leases_of_the_run(folder: RunFolder) -> list[str]:
    first = folder.read_manifest().get(_FIRST_LEASE, "")
    return [uri for uri in all_leases(folder) if storage.basename(uri) >= first]


@dataclass(frozen=True)
class Move:
    name: str
    """Of the run's new folder."""
    parts: Sequence[str]
    """Paths within the run folder."""

    @classmethod
    def of(cls, folder: RunFolder, overwritten: Iterable[str]) -> "Move":
        """`overwritten` are the URIs that callbacks will write, perhaps with placeholders."""
        parts, inside = list(OF_ONE_RUN), folder.uri + "/"
        for uri in (each for each in overwritten if each.startswith(inside)):
            found = [uri]
            if "{" in uri.removeprefix(inside):
                pattern = _A_NUMBER.join(map(re.escape, re.split(r"\{[^{}]*\}", uri)))
                files = folder.retry(
                    f"listing {folder.uri}", lambda: storage.list_files(folder.uri)
                )
                found = [each.uri for each in files if re.fullmatch(pattern, each.uri)]
            parts += (each.removeprefix(inside) for each in found)
        return cls(fresh_name(), [p for p in parts if not p.startswith(RunFolder.earlier_runs)])

    def place_after(self, folder: RunFolder, uri: str) -> str:
        is_moved = any(f"{uri}/".startswith(f"{folder.uri}/{part}/") for part in self.parts)
        aside = storage.join(folder.earlier_runs, self.name)
        return aside + uri.removeprefix(folder.uri) if is_moved else uri


def runs_in(folder: RunFolder) -> list[RunFolder]:
    """Those that were set aside, the newest first."""
    names = reversed(folder.names_in(folder.earlier_runs))
    return [replace(folder, uri=storage.join(folder.earlier_runs, name)) for name in names]


def find_run(folder: RunFolder, identity: str) -> RunFolder:
    """The run that was in the folder when it had that identity."""
    if not (identity and folder.has(folder.manifest)) or folder.identity() == identity:
        return folder
    for run in runs_in(folder):
        if run.has(run.manifest) and run.identity() == identity:
            return run
    raise SpecError(f"{folder.uri} now holds another run, and this result's own has been removed")


def set_aside(folder: RunFolder, move: Move, lease_uri: str) -> str | None:
    """Its new URI, or None if there was no run."""
    if not any(folder.has(storage.join(folder.uri, part)) for part in move.parts):
        return None
    plan = asdict(move) | {"before": storage.basename(lease_uri)}
    folder.write_json(folder.manifest, folder.read_manifest() | {_MOVE: plan})
    return finish_setting_aside(folder)


def finish_setting_aside(folder: RunFolder) -> str | None:
    manifest = folder.read_manifest()
    if not (move := manifest.pop(_MOVE, None)):
        return None
    aside = replace(folder, uri=storage.join(folder.earlier_runs, move["name"]))
    aside.write_json(aside.manifest, manifest)
    for uri in leases_of_the_run(folder):
        if (lease := storage.basename(uri)) < move["before"]:
            aside.write(storage.join(aside.leases, lease), folder.read(uri))
    for name in move["parts"]:
        source, target = storage.join(folder.uri, name), storage.join(aside.uri, name)
        folder.retry(f"moving {source}", partial(storage.finish_move, source, target))
    fresh = {"format": FORMAT, "id": secrets.token_hex(4), _FIRST_LEASE: move["before"]}
    folder.write_json(folder.manifest, fresh)
    return aside.uri

"""The one class that knows every path in a run folder."""

import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tfos_app import storage
from tfos_app.errors import SpecError

T = TypeVar("T")

FORMAT = 2
MODEL_FILE = "model.keras"
SAVED_MODEL = "saved_model"
MANIFEST = "run.json"
WITHOUT_SUMMARIES = ("checkpoints", "evaluations", "leases", SAVED_MODEL, "staged-rows")
OF_ONE_RUN = (
    # First, since it vouches for the model.
    "result.json",
    *(MODEL_FILE, SAVED_MODEL, "checkpoints", "evaluations", "metrics.json"),
    *("logs", "mlflow.json", "origin.json", "summaries"),
)
_OURS = {"checkpoints", "evaluations", "metrics.json", MODEL_FILE, "result.json", SAVED_MODEL}


def fresh_name() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"


def timestamp(seconds: float | None = None) -> str:
    """By default, now."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


class _Inside:
    """As an attribute of RunFolder, it gives the URI of `name` in that folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: Any, _: type) -> str:
        # Asked of the class, it gives the bare name.
        return storage.join(folder.uri, self._name) if folder else self._name


@dataclass(frozen=True)
class RunFolder:
    uri: str
    storage_timeout_s: float

    checkpoints = _Inside("checkpoints")
    earlier_runs = _Inside("earlier-runs")
    evaluations = _Inside("evaluations")
    leases = _Inside("leases")
    logs = _Inside("logs")
    summaries = _Inside("summaries")
    manifest = _Inside(MANIFEST)
    metrics = _Inside("metrics.json")
    model = _Inside(MODEL_FILE)
    origin = _Inside("origin.json")
    saved_model = _Inside(SAVED_MODEL)
    staged_rows = _Inside("staged-rows")
    result = _Inside("result.json")
    tracking = _Inside("mlflow.json")

    def evaluation(self, checkpoint_name: str) -> str:
        return storage.join(self.evaluations, f"{checkpoint_name}.json")

    def retry(self, what: str, operation: Callable[[], T]) -> T:
        """Rides out a store that is down, until the storage deadline."""
        return storage.with_retries(operation, what, self.storage_timeout_s)

    def names_in(self, uri: str) -> list[str]:
        """Leaves out hidden names, which are writes in progress."""
        entries = self.retry(f"listing {uri}", lambda: storage.list_dir(uri))
        return [entry.name for entry in entries if not entry.name.startswith(".")]

    def read(self, uri: str) -> bytes:
        return self.retry(f"reading {uri}", lambda: storage.read_bytes(uri))

    def write(self, uri: str, data: bytes) -> None:
        self.retry(f"writing {uri}", lambda: storage.write_bytes(uri, data))

    def read_json(self, uri: str) -> Any:
        """None if the file is missing or damaged."""
        try:
            return json.loads(self.read(uri))
        except (FileNotFoundError, ValueError, RecursionError):
            return None

    def scored(self) -> list[str]:
        """The names of the checkpoints that have an evaluation."""
        return [name.removesuffix(".json") for name in self.names_in(self.evaluations)]

    def read_evaluations(self) -> dict[str, Any]:
        return {name: self.read_json(self.evaluation(name)) for name in self.scored()}

    def write_json(self, uri: str, content: object) -> None:
        self.write(uri, json.dumps(content, indent=1).encode())

    def remove(self, uri: str) -> None:
        self.retry(f"removing {uri}", lambda: storage.remove(uri))

    def has(self, uri: str) -> bool:
        return self.retry(f"looking for {uri}", lambda: storage.exists(uri))

    def is_used(self) -> bool:
        return not _OURS.isdisjoint(self.names_in(self.uri))

    def identity(self) -> str:
        """Differs for a new run in the same place."""
        return str(self.read_manifest()["id"])

    def check_readable(self) -> None:
        """For those who only look, and so make nothing."""
        if not self.has(self.manifest):
            state = f"has no {MANIFEST}" if self.has(self.uri) else "does not exist"
            raise SpecError(f"{self.uri} {state}. Give the run_dir of a run.")
        self.read_manifest()

    def open(self) -> None:
        """Makes the folder, or checks that it is a run folder that this release can read."""
        names = set(self.names_in(self.uri))
        if MANIFEST in names:
            self.read_manifest()
        elif taken := names & {*_OURS, RunFolder.staged_rows, RunFolder.origin}:
            raise SpecError(
                f"{self.uri} is not a run folder, and a run would overwrite its "
                f"{min(taken)}. Choose another run_dir."
            )
        else:
            self.write_json(self.manifest, {"format": FORMAT, "id": secrets.token_hex(4)})

    def upgrade(self) -> None:
        """For the holder of its lock. An earlier release could not read this one's checkpoints."""
        if (manifest := self.read_manifest())["format"] < FORMAT:
            self.write_json(self.manifest, manifest | {"format": FORMAT})

    def read_manifest(self) -> dict[str, Any]:
        match manifest := self.read_json(self.manifest):
            case {"format": int(found)} if found > FORMAT:
                raise SpecError(
                    f"{self.uri} has run folder format {found}, and this release reads up to "
                    f"{FORMAT}. Upgrade tfos-app."
                )
            case {"format": int(), "id": str(name)} if name.isalnum():
                return dict(manifest)
        raise SpecError(
            f"the {MANIFEST} in {self.uri} is damaged, or belongs to another program. "
            "Choose another run_dir."
        )

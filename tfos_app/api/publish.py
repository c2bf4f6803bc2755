"""`publish`: making a model the current one in a folder, and keeping those before it."""

import re
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.models.saving import registry
from tfos_app.models.saving.stored import (
    GRAPH_FILE,
    digest_of,
    model_file_at,
    require_finite_model,
    require_zip,
)
from tfos_app.models.saving.stored_inputs import IN_SAVED_MODEL, StoredInputs
from tfos_app.runs.folder import MANIFEST, MODEL_FILE, SAVED_MODEL
from tfos_app.spark.session import PathLike, locate
from tfos_app.spec import Timeouts
from tfos_app.storage.files import copy_file

SERVING = "serving"
_VERSION = re.compile(r"(?P<number>\d+)-(?P<digest>[0-9a-f]{16})\.keras")


def publish(model: PathLike, folder: PathLike) -> str:
    """Makes a model the current one in a folder, which also keeps the earlier ones.

    A reader of `folder`/model.keras sees the old model or the new one, whole. The same call again
    adds nothing. The model's SavedModel goes to a new numbered folder under `folder`/serving, which
    TensorFlow Serving can watch.

    Args:
        model: A `.keras` file, a finished run's folder, or a `models:/` or `runs:/` URI.
        folder: Where to publish it. It may not be a run folder.

    Returns:
        The URI of this model's copy under `folder`/versions.

    Raises:
        SpecError: The model is missing or damaged, or has NaN or infinity in its weights. Or it
            has no SavedModel, and the folder serves an earlier one.
        StorageError: A store is down, or refused the write.
    """
    with registry.located(model) as source:
        once = partial(_publish, source, locate(folder))
        return storage.with_retries(once, f"publishing to {folder}", Timeouts.storage_s)


def _publish(model: str, folder: str) -> str:
    """Through this host's disk, since a model may be larger than its memory."""
    with tempfile.TemporaryDirectory(prefix="tfos-model-") as scratch:
        storage.download(source := model_file_at(model), new := Path(scratch, MODEL_FILE))
        with new.open("rb") as file:
            require_zip(file, source)
            _check_destination(folder)
            require_finite_model(file, model)
        _serve(digest_of(new), model, storage.join(folder, SERVING))
        current, versions = storage.join(folder, MODEL_FILE), storage.join(folder, "versions")
        if storage.exists(current):
            # Someone may have put it there by hand.
            storage.download(current, earlier := Path(scratch, "earlier"))
            _keep(earlier, versions)
        version = _keep(new, versions)
        storage.upload(new, current)
    return version


def _serve(digest: str, model: str, serving: str) -> None:
    """A server takes the highest number, so a model that is published again gets a new one."""
    numbered = {int(e.name): e.uri for e in storage.list_dir(serving) if e.name.isdecimal()}
    served = [numbered[number] for number in sorted(numbered, reverse=True)]
    if served and _is_made_from(served[0], digest):
        return
    home = model if storage.is_dir(model) else storage.parent(model)
    # Beside it in a run folder, among these, or in another folder that `publish` keeps.
    others = [storage.join(each, SERVING) for each in (home, storage.parent(home))]
    candidates = [storage.join(home, SAVED_MODEL), *served]
    candidates += [entry.uri for each in others for entry in storage.list_dir(each)]
    if source := next((uri for uri in candidates if _is_made_from(uri, digest)), None):
        # The time keeps rival publishers apart.
        number = max(time.time_ns() // 10**6, max(numbered, default=0) + 1)
        _copy_saved_model(source, storage.join(serving, str(number)))
    elif served:
        raise SpecError(
            f"{model} has no SavedModel, so a server that watches {serving} would go on with the "
            "earlier model. Publish a run that has one, or remove that folder if nothing serves it."
        )


def _copy_saved_model(source: str, target: str) -> None:
    """A folder that has the graph is whole."""
    names = [file.uri.removeprefix(source + "/") for file in storage.list_files(source)]
    late = [] if storage.moves_at_once(target) else [GRAPH_FILE]
    draft = storage.join(storage.parent(target), f"_draft-{uuid.uuid4().hex}")
    try:
        for name in (name for name in names if name not in late):
            copy_file(storage.join(source, name), storage.join(draft, name))
        storage.move(draft, target)
    finally:
        storage.remove(draft)
    for name in late:
        copy_file(storage.join(source, name), storage.join(target, name))


def _is_made_from(saved_model: str, digest: str) -> bool:
    facts = storage.join(saved_model, IN_SAVED_MODEL)
    if not (storage.is_dir(saved_model) and storage.exists(storage.join(saved_model, GRAPH_FILE))):
        return False
    return storage.exists(facts) and (
        StoredInputs.from_json(storage.read_bytes(facts)).keras_file == digest
    )


def _check_destination(folder: str) -> None:
    if folder.endswith(".keras") or (storage.exists(folder) and not storage.is_dir(folder)):
        raise SpecError(f"{folder} names a file. Publish to a folder, which gets {MODEL_FILE}.")
    if storage.exists(storage.join(folder, MANIFEST)):
        raise SpecError(f"{folder} is a run folder, with a model of its own. Choose another.")


def _keep(model: Path, versions: str) -> str:
    """The digest in a name finds a retry's earlier copy, and keeps rival publishers apart."""
    digest = digest_of(model)[:16]
    found = (_VERSION.fullmatch(entry.name) for entry in storage.list_dir(versions))
    kept = [version for version in found if version]
    for version in kept:
        if version["digest"] == digest:
            return storage.join(versions, version[0])
    number = max((int(version["number"]) for version in kept), default=0) + 1
    uri = storage.join(versions, f"{number:06d}-{digest}.keras")
    storage.upload(model, uri)
    return uri

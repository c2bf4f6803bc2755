"""The user's functions inside a `.keras` file, in members of the zip that Keras ignores.

Each is a pickle with a manifest beside it. It runs only for a caller who trusts the file, or in the
process that trained the model.
"""

import hashlib
import io
import json
import pickle
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfos_app import storage
from tfos_app.errors import SpecError
from tfos_app.models.columns import BatchFunction
from tfos_app.system.pickling import dumps_with_source

FORMAT = 1
PREPROCESS, BUILDER, OBJECTS = "preprocess", "build_model", "custom_objects"
PYTHON_RELEASE = f"{sys.version_info.major}.{sys.version_info.minor}"

_own_code: dict[str, bytes] = {}
"""By the id of each pickle that a `fit` of this process has stored, the one that its chief sent."""


class Untrusted(SpecError):
    """Stored code was not allowed to run."""


def attach(model_file: Path, name: str, value: object) -> None:
    manifest = {"format": FORMAT, "python": PYTHON_RELEASE}
    members = {
        f"tfos/{name}.json": json.dumps(manifest),
        f"tfos/{name}.pkl": dumps_with_source(value),
    }
    copy_members(members, model_file)


def members_of(model_file: bytes, name: str) -> dict[str, bytes]:
    """The manifest and then the pickle, as they are stored, so that no code runs."""
    with zipfile.ZipFile(io.BytesIO(model_file)) as archive:
        wanted = [f"tfos/{name}.json", f"tfos/{name}.pkl"]
        return {each: archive.read(each) for each in wanted if each in archive.namelist()}


def copy_members(members: Mapping[str, Any], model_file: Path) -> None:
    with zipfile.ZipFile(model_file, "a") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def own_code_for(uri: str, own: Mapping[str, object]) -> dict[str, bytes]:
    """On the chief: by the id of each function in a stored model, a pickle of this call's own."""
    with storage.open_read(uri) as file, zipfile.ZipFile(file) as archive:
        stored = {
            name: f"tfos/{name}.pkl" for name in own if f"tfos/{name}.pkl" in archive.namelist()
        }
        return {_id(archive.read(stored[name])): dumps_with_source(own[name]) for name in stored}


def trust(own_code: Mapping[str, bytes]) -> None:
    """From now on those pickles run in place of the stored ones, and need no permission."""
    _own_code.update(own_code)


def vetted(model_file: bytes, name: str, trusted: bool) -> tuple[Any, bytes] | None:
    """The manifest, and a pickle that may be loaded. None if the model has no such function."""
    if not (members := members_of(model_file, name)):
        return None
    text, stored = members.values()
    if (manifest := json.loads(text))["format"] > FORMAT:
        raise SpecError("this model was saved by a later release. Upgrade tfos-app.")
    instead = {
        PREPROCESS: "give the function itself as preprocess=...",
        BUILDER: "give the model to fit as initial_weights",
        OBJECTS: "log the model again with this one",
    }[name]
    if manifest["python"] != PYTHON_RELEASE:
        raise SpecError(
            f"this model's {name} was saved by Python {manifest['python']}, and this is "
            f"{PYTHON_RELEASE}. Use that release, or {instead}"
        )
    if (code := stored if trusted else _own_code.get(_id(stored))) is None:
        raise Untrusted(
            f"this model carries its {name} function as a pickle, which can run any code. Pass "
            f"safe_mode=False if you trust the file, or {instead}"
        )
    return manifest, code


def read_preprocess(model_file: bytes, trusted: bool) -> BatchFunction | None:
    found = vetted(model_file, PREPROCESS, trusted)
    return pickle.loads(found[1]) if found else None


def _id(code: bytes) -> str:
    return hashlib.sha256(code).hexdigest()

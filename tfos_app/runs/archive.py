"""Nested dicts and lists of arrays in one `.npz` file, with no pickle in it."""

import json
import zipfile
from typing import IO, Any

import numpy as np

_TREE = "tree.json"


class DamagedArchive(Exception):
    pass


def write(tree: Any, stream: IO[bytes]) -> None:
    arrays: list[Any] = []

    def reference(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")
        # NumPy's format has no bfloat16 or float8, and float32 holds each of their values.
        arrays.append(value.astype(np.float32) if value.dtype.isbuiltin == 2 else value)
        return {"$array": len(arrays) - 1}

    text = json.dumps(tree, default=reference)
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_TREE, text)
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(stream: IO[bytes]) -> Any:
    try:
        with zipfile.ZipFile(stream) as archive:

            def resolve(item: dict[str, Any]) -> Any:
                if "$array" not in item:
                    return item
                with archive.open(f"{item['$array']}.npy") as member:
                    return np.lib.format.read_array(member, allow_pickle=False)

            return json.loads(archive.read(_TREE), object_hook=resolve)
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise DamagedArchive(str(error)) from error

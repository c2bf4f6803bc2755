"""BLAKE2b with a digest of 8 bytes, which is the hash of text in a row's key."""

import ctypes
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tfos_app.data.columns import Array
from tfos_app.data.formats.arrow import buffers_of
from tfos_app.system.native import library_path

SOURCE = Path(__file__).with_name("blake2b.c")
# With fewer texts, most of a vector's lanes would be idle.
_FEWEST_TEXTS = 16


def digest(text: str | bytes) -> int:
    data = text.encode() if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def digests(texts: pa.Array) -> Array:
    """Of large strings or large binaries, with no null."""
    if len(texts) < _FEWEST_TEXTS or not kernels():
        distinct = texts.view(pa.large_binary()).dictionary_encode()
        found = np.array([*map(digest, distinct.dictionary.to_pylist())], np.uint64)
        indices: Array = np.from_dlpack(distinct.indices)  # `to_numpy` would import pandas
        return found[indices]
    (data, offsets), found = buffers_of(texts), np.empty(len(texts), np.uint64)
    kernels()[-1](data.ctypes, offsets.ctypes, ctypes.c_int64(len(texts)), found.ctypes)
    return found


@cache
def kernels() -> list[Any]:
    """Those of `blake2b.c` that can run here. The last is the fastest."""
    try:
        library = ctypes.CDLL(str(library_path(SOURCE)))
    except OSError:
        return []
    return [library.tfos_blake2b_avx2, library.tfos_blake2b_avx512][: library.tfos_vector_units()]

"""Calls `loops.c`. Keys are an array with two columns of int64: a table's number, and an id."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tfos_app.data.columns import Array
from tfos_app.system.native import library_path

SOURCE = Path(__file__).with_name("loops.c")
_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_int64, "f": ctypes.c_float, "b": ctypes.c_bool}
_ARGUMENTS = {
    "find": "pnppnp",
    "insert": "pnppn",
    "remove": "pnppn",
    "distinct": "pnpnnbppp",
    "add": "pnppnnbb",
    "update_some": "pfnpnnpnpn",
    "update_all": "pfnpnnppnpnp",
}


class Rule(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int64),
        *((name, ctypes.c_double) for name in ("decay", "first", "second", "epsilon")),
        ("has_momentum", ctypes.c_bool),
        ("has_squares", ctypes.c_bool),
    )


@cache
def load() -> Any:
    """Raises OSError where it cannot run."""
    library = ctypes.CDLL(str(library_path(SOURCE)))
    for name, codes in _ARGUMENTS.items():
        function = getattr(library, f"tfos_{name}")
        function.argtypes, function.restype = [_TYPES[code] for code in codes], None
    return library


class Index:
    """From keys to their places in an array of them, which each call is given as `stored`."""

    def __init__(self, most: int) -> None:
        self.most = 1 << most.bit_length()
        self._cells = np.full(2 * self.most, -1, np.int64)
        self.head = _ints(self._cells), len(self._cells) - 1

    def find(self, stored: Array, keys: Array) -> Array:
        """With -1 for one that is not there."""
        places = np.empty(len(keys), np.int64)
        load().tfos_find(*self.head, _ints(stored), _ints(keys), len(keys), _ints(places))
        return places

    def insert(self, stored: Array, places: Array) -> None:
        load().tfos_insert(*self.head, _ints(stored), _ints(places), len(places))

    def remove(self, stored: Array, places: Array) -> None:
        load().tfos_remove(*self.head, _ints(stored), _ints(places), len(places))


def distinct(
    keys: Array, owners: int = 1, scatters: bool = False
) -> tuple[Array, Array, list[slice]]:
    """Those keys by owner, where each of `keys` is among them, and each owner's span."""
    found, copies = np.empty_like(keys), np.empty(len(keys), np.int64)
    index, ends = Index(len(keys)), np.zeros(owners, np.int64)
    given = _ints(keys), len(keys), owners, scatters
    load().tfos_distinct(*index.head, *given, _ints(found), _ints(copies), _ints(ends))
    bounds = [0, *ends.tolist()]
    return found[: bounds[-1]], copies, [*map(slice, bounds, bounds[1:])]


def summed(
    count: int,
    copies: Array,
    parts: Sequence[Array],
    squares: bool = False,
    sightings: bool = False,
) -> Array:
    """For each of `count` keys the sum of its rows in `parts`, of their squares, and of ones."""
    width, done = parts[0].shape[1], 0
    sums = np.zeros((count, width * (1 + squares) + sightings), np.float32)
    if sum(map(len, parts)) != len(copies) or any(part.shape[1] != width for part in parts):
        raise ValueError("a gradient does not have a row for each of its ids")
    head, first = (_floats(sums), sums.shape[1]), _ints(copies)
    for part in parts:
        own = first + done * copies.itemsize
        load().tfos_add(*head, own, _floats(part), len(part), width, squares, sightings)
        done += len(part)
    return sums


def update(
    rule: Rule, rate: float, steps_before: int, parts: Sequence[Array], places: Array, sums: Array
) -> None:
    """`sums` has a row for each of `places`, which differ, except for -1."""
    (rows, width), columns = parts[0].shape, sums.shape[1]
    fits = len(sums) == len(places) and columns >= width * (1 + rule.has_squares)
    if not fits or (len(places) and not -1 <= places.min() <= places.max() < rows):
        raise ValueError("a gradient does not fit its table")
    addresses = (ctypes.c_void_p * len(parts))(*map(_floats, parts))
    head = ctypes.byref(rule), rate, steps_before, addresses
    tail = len(places), _floats(sums), columns
    if rule.has_momentum or rule.decay:
        order, zeros = np.argsort(places), np.zeros(columns, np.float32)
        load().tfos_update_all(
            *head, rows, width, _ints(places), _ints(order), *tail, _floats(zeros)
        )
    else:
        load().tfos_update_some(*head, len(parts), width, _ints(places), *tail)


def _ints(array: Array) -> int:
    return _address(array, "l")


def _floats(array: Array) -> int:
    return _address(array, "f")


def _address(array: Array, code: str) -> int:
    if not (array.dtype == code and array.flags.c_contiguous and array.flags.aligned):
        raise TypeError(f"the loops cannot take {array.dtype} with strides {array.strides}")
    return array.ctypes.data

"""A 64-bit key for each row, from its values alone, and permutations that need no memory.

The key decides a row's place in the shuffle, which therefore depends neither on partitions nor on
the width of a type. Checkpoints rely on that: never change these results.
"""

from collections import defaultdict
from functools import lru_cache

import numpy as np
import pyarrow as pa

from tfos_app.data.columns import Array, Batch, null_rows, rows_in
from tfos_app.data.feed.blake2b import digest, digests
from tfos_app.data.formats import vectors
from tfos_app.data.formats.arrow import is_text, offsets_of, text_array, unnest
from tfos_app.data.integers import EXACT_IN_A_DOUBLE

_CACHE_SIZED_VALUES = 1 << 15
_FEISTEL_ROUNDS = 6


def row_keys(batch: Batch) -> Array:
    keys = np.zeros(rows_in(batch), np.uint64)
    scalars = defaultdict(list)
    for name, array in batch.items():
        if not isinstance(array, np.ndarray):
            keys += _sums(name, array) if isinstance(array, pa.Array) else np.uint64(0)
        elif array.ndim == 1:
            scalars[array.dtype].append(name)
        else:
            _add_words(keys, array.reshape(len(keys), array.size // len(keys)), (name,))
    for names in scalars.values():
        _add_words(keys, np.array([batch[name] for name in names]).T, tuple(names))
    return scramble(keys)


def order_sum(keys: Array, places: Array) -> int:
    """Added up over all the rows, modulo 2**64, it tells one order of them from another."""
    return int(scramble(keys + scramble(places.astype(np.uint64))).sum())


def scramble(words: Array) -> Array:
    """The SplitMix64 finaliser. A dynamic table's first values depend on it too."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = words ^ (words >> np.uint64(shift))
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def salt(*seeds: object) -> np.uint64:
    return np.uint64(digest(" ".join(map(str, seeds))))


def permuted(numbers: Array, count: int, *seeds: object) -> Array:
    """Where a seeded permutation of `range(count)` sends these.

    A Feistel network permutes the next power of four, and is applied again to what falls outside.
    """
    bits = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask, salts = np.uint64((1 << int(bits)) - 1), [salt(*seeds, n) for n in range(_FEISTEL_ROUNDS)]
    result, outside = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(outside):
        left, right = result[outside] >> bits, result[outside] & mask
        for each in salts:
            left, right = right, left ^ (scramble(right + each) & mask)
        result[outside] = walked = left << bits | right
        outside = outside[walked >= count]
    return result.astype(np.int64)


def _add_words(keys: Array, values: Array, names: tuple[str, ...]) -> None:
    """`values` has a row for each key: one array column, or several columns of scalars."""
    width = values.shape[1] // len(names)
    for first in range(0, values.shape[1], _CACHE_SIZED_VALUES):
        last = min(first + _CACHE_SIZED_VALUES, values.shape[1])
        factors, stride = _factors(names, width, first, last), _CACHE_SIZED_VALUES // (last - first)
        for start in range(0, len(keys), stride):
            rows = slice(start, start + stride)
            keys[rows] += _words(values[rows, first:last]) @ factors


def _sums(name: str, values: pa.Array) -> Array:
    """What `_add_words` adds for the same rows as an array, and something more for a null."""
    if is_text(values.type) and not values.null_count:
        return np.asarray(digests(values) * _factors((name,), 1, 0, 1))
    if vectors.is_vector(values.type):
        counts, places, numbers = vectors.entries(values)
        ends, words = offsets_of(counts), _words(numbers)
    else:
        (levels, leaves), ends = unnest(values), np.arange(len(values) + 1)
        for lengths in levels:
            ends = offsets_of(lengths.fill_null(0).to_numpy())[ends]
        places = np.arange(len(leaves)) - np.repeat(ends[:-1], np.diff(ends))
        words, there = np.zeros(len(leaves), np.uint64), leaves.drop_null()
        if len(there):
            is_there = leaves.is_valid().to_numpy(zero_copy_only=False)
            words[is_there] = (
                digests(there) if is_text(there.type) else _words(there.to_numpy(False))
            )
    factors = scramble(places.astype(np.uint64) + np.uint64(digest(name))) | np.uint64(1)
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(words * factors)])
    return np.asarray(np.diff(totals[ends]) + null_rows(values) * salt("null", name))


def _words(values: Array) -> Array:
    if values.dtype == object:
        return digests(text_array(values.flat)).reshape(values.shape)
    # As doubles, 3 and 3.0 agree; an RDD may hold both in one column.
    words = values.astype(np.float64).view(np.uint64)
    words ^= words >> np.uint64(32)
    if values.dtype.kind in "iu" and values.itemsize == 8 and _is_huge(values):
        # A double drops the low bits of a large id. For any other integer this adds zero.
        words += scramble(values.astype(np.uint64)) * (np.abs(values) >= EXACT_IN_A_DOUBLE)
    return words


def _is_huge(values: Array) -> bool:
    return bool(values.max() >= EXACT_IN_A_DOUBLE or values.min() <= -EXACT_IN_A_DOUBLE)


@lru_cache(maxsize=64)
def _factors(names: tuple[str, ...], width: int, first: int, last: int) -> Array:
    column, within = np.divmod(np.arange(first, last), width)
    of_names = np.array([digest(name) for name in names], np.uint64)
    return scramble(within.astype(np.uint64) + of_names[column]) | np.uint64(1)

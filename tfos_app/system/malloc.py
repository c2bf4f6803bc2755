"""Settings of glibc's malloc, for a process that is already running. Elsewhere they do nothing."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def keep_freed(nbytes: int) -> None:
    """Buffers up to that size are used again, and not handed back to the kernel and faulted in."""
    _set(_TRIM_THRESHOLD, nbytes)
    _set(_MMAP_THRESHOLD, nbytes)


def give_back() -> None:
    """Hands what is free to the kernel, even from between blocks that are in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def share_one_arena() -> None:
    """Among later threads. Otherwise each would keep the most that it has ever held."""
    _set(_ARENA_MAX, 1)


def _set(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)

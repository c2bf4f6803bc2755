"""Files that are only in memory, and go when their last descriptor closes.

Conda builds its Python for an old glibc, and so without `os.memfd_create`.
"""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)

ARE_AVAILABLE = _memfd_create is not None


def create(name: str) -> int:
    """Its descriptor. The name shows only in /proc."""
    assert _memfd_create
    if (descriptor := int(_memfd_create(name.encode(), _CLOSE_ON_EXEC))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor

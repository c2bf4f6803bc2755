"""Reads an object in ranges, and several ranges ahead once the reading is sequential."""

import io
import os
from collections import deque
from concurrent.futures import Future
from functools import partial

from tfos_app.storage import threads
from tfos_app.storage.failures import Diagnosed
from tfos_app.storage.s3.bucket import Bucket, Rejection, Reply

_FIRST_RANGE_BYTES = 1 << 20
_LARGEST_RANGE_BYTES = 8 << 20
_RANGES_AT_ONCE = 4


class Download(io.RawIOBase):
    """The first request also tells the size, so a small file takes only that one."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._position = self._start = self._streak = 0
        self._ahead: deque[Future[bytes]] = deque()
        try:
            reply = self._get(0, _FIRST_RANGE_BYTES)
        except Rejection as rejection:
            if rejection.status != 416:
                raise
            # An empty object has no first byte.
            reply = bucket.call("get_object", Key=key)
        self._held: bytes = reply["Body"]
        self._version = reply["ETag"]
        self._size = int(reply.get("ContentRange", "").rpartition("/")[2] or len(self._held))
        self._asked_until = len(self._held)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        if self._position >= self._size:
            return b""
        if not 0 <= self._position - self._start < len(self._held):
            self._move_on()
        offset = self._position - self._start
        data = self._held[offset : offset + size if size >= 0 else None]
        self._position += len(data)
        return data

    def _move_on(self) -> None:
        is_sequential = self._position == self._start + len(self._held)
        self._streak = min(self._streak + 1, _RANGES_AT_ONCE) if is_sequential else 0
        if not is_sequential or not self._ahead:
            self._ahead.clear()
            self._asked_until = self._position
        count = min(_FIRST_RANGE_BYTES << self._streak, _LARGEST_RANGE_BYTES)
        while len(self._ahead) < max(1, self._streak) and self._asked_until < self._size:
            self._ahead.append(threads.start(partial(self._fetch, self._asked_until, count)))
            self._asked_until += count
        try:
            self._held, self._start = self._ahead.popleft().result(), self._position
        except BaseException:
            self._ahead.clear()
            raise

    def _fetch(self, start: int, count: int) -> bytes:
        count = min(count, self._size - start)
        try:
            reply = self._get(start, count)
        except Rejection as rejection:
            if rejection.status == 416:
                raise _replaced() from None
            raise
        if reply["ETag"] != self._version:
            raise _replaced()
        if len(reply["Body"]) != count:
            raise OSError(f"the store sent {len(reply['Body'])} bytes for a range of {count}")
        return bytes(reply["Body"])

    def _get(self, start: int, count: int) -> Reply:
        span = f"bytes={start}-{start + count - 1}"
        return self._bucket.call("get_object", Key=self._key, Range=span)


def _replaced() -> Diagnosed:
    return Diagnosed("it was replaced while it was being read", "Read it again.", final=False)

"""Moves one object's bytes: down in ranges and up in parts, several at a time.

A read never mixes two versions of an object, and a write appears only at its last step.
"""

import io
import logging
import os
from collections import deque
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from tfos_app.storage import threads
from tfos_app.storage.failures import Changed, Diagnosed
from tfos_app.storage.stores.s3 import claims
from tfos_app.storage.stores.s3.bucket import Bucket, Rejection, Reply
from tfos_app.storage.threads import progress, unwatched

_FIRST_RANGE_BYTES = 1 << 20
_LARGEST_RANGE_BYTES = 8 << 20
_RANGES_AT_ONCE = 4
_PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_PARTS_PER_DOUBLING = 1_000
_PARTS_AT_ONCE = 4
_COPIED_PART_BYTES = 256 << 20
_WAIT_FOR_PARTS_S = 10

_logger = logging.getLogger("tfos_app")


class Download(io.RawIOBase):
    """Reads ahead once the reading is sequential. A small file takes only one request."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._position = self._start = self._streak = 0
        self._ahead: deque[futures.Future[bytes]] = deque()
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
            fetch = partial(self._fetch, self._asked_until, count)
            self._ahead.append(threads.start_or_call(fetch, progress()))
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
            if rejection.status != 416:
                raise
            reply = {}
        if reply.get("ETag") != self._version:
            raise Changed
        if len(reply["Body"]) != count:
            raise OSError(f"the store sent {len(reply['Body'])} bytes for a range of {count}")
        return bytes(reply["Body"])

    def _get(self, start: int, count: int) -> Reply:
        span = f"bytes={start}-{start + count - 1}"
        return self._bucket.call("get_object", Key=self._key, Range=span)


class Upload:
    def __init__(self, bucket: Bucket, key: str, metadata: dict[str, str], replace: bool) -> None:
        self._bucket, self._key, self._metadata, self._replace = bucket, key, metadata, replace
        self._buffer = bytearray()
        self._parts: _Parts | None = None

    def write(self, data: bytes) -> int:
        # The size is not known beforehand, so parts grow to keep within their number.
        count = len(self._parts.sent) if self._parts else 0
        if len(self._buffer) >= _PART_BYTES << count // _PARTS_PER_DOUBLING:
            self._send_part()
        self._buffer += data
        return len(data)

    def publish(self) -> None:
        if self._parts:
            self._send_part()
            finish = self._parts.completion()
        else:
            content = {"Body": bytes(self._buffer), "Metadata": self._metadata}
            finish = partial(self._bucket.call, "put_object", Key=self._key, **content)
        if self._replace:
            finish()
        else:
            claims.create_exclusively(self._bucket, self._key, finish)

    def discard(self) -> None:
        if self._parts:
            self._parts.abort()

    def _send_part(self) -> None:
        self._parts = self._parts or _Parts(self._bucket, self._key, self._metadata)
        body, self._buffer = bytes(self._buffer), bytearray()
        self._parts.add("upload_part", Body=body)


def copy(bucket: Bucket, src: str, dst: str, size: int) -> None:
    """Inside the store. In parts, since one request must end within a minute and 5 GB."""
    source = {"Bucket": bucket.name, "Key": src}
    if size <= _COPIED_PART_BYTES:
        bucket.call("copy_object", Key=dst, CopySource=source)
        return
    parts = _Parts(bucket, dst, {})
    try:
        for start in range(0, size, _COPIED_PART_BYTES):
            span = f"bytes={start}-{min(start + _COPIED_PART_BYTES, size) - 1}"
            parts.add("upload_part_copy", CopySource=source, CopySourceRange=span)
        complete = parts.completion()
        complete()
    except BaseException:
        parts.abort()
        raise


class _Parts:
    def __init__(self, bucket: Bucket, key: str, metadata: dict[str, str]) -> None:
        self._bucket = bucket
        reply = bucket.call("create_multipart_upload", Key=key, Metadata=metadata)
        self._names = {"Key": key, "UploadId": reply["UploadId"]}
        self.sent: list[futures.Future[dict[str, Any]]] = []
        self._progress = threads.Progress()

    def add(self, operation: str, **content: Any) -> None:
        if len(self.sent) == _MOST_PARTS:
            raise Diagnosed(f"it needs over {_MOST_PARTS} parts", "Split the file.", final=True)
        if len(self.sent) >= _PARTS_AT_ONCE:
            self.sent[-_PARTS_AT_ONCE].result()
        send = partial(self._send, operation, len(self.sent) + 1, content)
        self.sent.append(threads.start_or_call(send, self._progress))

    def completion(self) -> Callable[..., object]:
        """Waits for the parts, and gives the request that makes the object appear."""
        listed = {"MultipartUpload": {"Parts": [part.result() for part in self.sent]}}
        return partial(self._bucket.call, "complete_multipart_upload", **self._names, **listed)

    def abort(self) -> None:
        self._progress.abandoned = True
        # A part that arrives after the abort may be kept, and billed.
        futures.wait(self.sent, _WAIT_FOR_PARTS_S)
        try:
            with unwatched():
                self._bucket.call("abort_multipart_upload", **self._names)
        except OSError as error:
            if not (isinstance(error, Rejection) and error.code == "NoSuchUpload"):
                _logger.warning(
                    "An unfinished upload of %s stays in the bucket %s until a lifecycle rule "
                    "removes it, because it could not be aborted.",
                    *(self._names["Key"], self._bucket.name),
                )

    def _send(self, operation: str, number: int, content: dict[str, Any]) -> dict[str, Any]:
        reply = self._bucket.call(operation, **self._names, PartNumber=number, **content)
        return {"PartNumber": number, "ETag": reply.get("CopyPartResult", reply)["ETag"]}

"""Writes an object with one request, or in parallel parts. It appears only at the last step."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from tfos_app.storage import progress, threads
from tfos_app.storage.failures import Diagnosed
from tfos_app.storage.s3 import claims
from tfos_app.storage.s3.bucket import Bucket, Rejection

PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_PARTS_PER_DOUBLING = 1_000
_PARTS_AT_ONCE = 4
_COPIED_PART_BYTES = 256 << 20
_WAIT_FOR_PARTS_S = 10

_logger = logging.getLogger(__name__)


class Upload:
    def __init__(self, bucket: Bucket, key: str, metadata: dict[str, str], replace: bool) -> None:
        self._bucket, self._key, self._metadata, self._replace = bucket, key, metadata, replace
        self._buffer = bytearray()
        self._parts: _Parts | None = None

    def write(self, data: bytes) -> int:
        # The size is not known beforehand, so parts grow to keep within their number.
        count = self._parts.count if self._parts else 0
        if len(self._buffer) >= PART_BYTES << count // _PARTS_PER_DOUBLING:
            self._send_part()
        self._buffer += data
        return len(data)

    def publish(self) -> None:
        finish: Callable[..., object]
        if self._parts:
            self._send_part()
            finish = partial(self._parts.complete, self._parts.wait())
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
        parts.complete(parts.wait())
    except BaseException:
        parts.abort()
        raise


class _Parts:
    def __init__(self, bucket: Bucket, key: str, metadata: dict[str, str]) -> None:
        self._bucket = bucket
        reply = bucket.call("create_multipart_upload", Key=key, Metadata=metadata)
        self._names = {"Key": key, "UploadId": reply["UploadId"]}
        self._running: deque[futures.Future[dict[str, Any]]] = deque()
        self._done: list[dict[str, Any]] = []
        self._progress = progress.Progress(outer=progress.current())
        self.count = 0

    def add(self, operation: str, **content: Any) -> None:
        if self.count == _MOST_PARTS:
            raise Diagnosed(f"it needs over {_MOST_PARTS} parts", "Split the file.", final=True)
        if len(self._running) == _PARTS_AT_ONCE:
            self._done.append(self._running.popleft().result())
        self.count += 1
        self._running.append(threads.start(partial(self._send, operation, self.count, content)))

    def wait(self) -> list[dict[str, Any]]:
        return self._done + [part.result() for part in self._running]

    def complete(self, parts: list[dict[str, Any]], **conditions: str) -> None:
        listed = {"MultipartUpload": {"Parts": parts}}
        self._bucket.call("complete_multipart_upload", **self._names, **listed, **conditions)

    def abort(self) -> None:
        self._progress.abandoned = True
        # A part that arrives after the abort may be kept, and billed.
        futures.wait(self._running, _WAIT_FOR_PARTS_S)
        try:
            with progress.unwatched():
                self._bucket.call("abort_multipart_upload", **self._names)
        except OSError as error:
            if not (isinstance(error, Rejection) and error.code == "NoSuchUpload"):
                _logger.warning(
                    "An unfinished upload of %s stays in the bucket %s until a lifecycle rule "
                    "removes it, because it could not be aborted.",
                    *(self._names["Key"], self._bucket.name),
                )

    def _send(self, operation: str, number: int, content: dict[str, Any]) -> dict[str, Any]:
        progress.watched.set(self._progress)
        reply = self._bucket.call(operation, **self._names, PartNumber=number, **content)
        return {"PartNumber": number, "ETag": reply.get("CopyPartResult", reply)["ETag"]}

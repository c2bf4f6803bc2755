"""Requests to one bucket: their form, their retries and their errors."""

import base64
import errno
import hashlib
import io
import logging
import math
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import botocore.session
from botocore import exceptions, handlers, loaders
from botocore.config import Config

from tfos_app.storage import settings
from tfos_app.storage.deadlines import retry
from tfos_app.storage.failures import AccessDenied, Diagnosed
from tfos_app.storage.stores.s3.profile import Profile
from tfos_app.storage.threads import progress

Reply = dict[str, Any]

_CONNECTIONS = 64
_PIECE_BYTES = 128 << 10
_TRIES_IF_BUSY = 8
_TRIES_IF_UNREACHABLE = 4
# A host's metadata service has a second to answer, and misses that when it is busy.
_TRIES_IF_NO_KEYS = 3
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)
_BUSY_CODES = {"ConditionalRequestConflict", "RequestTimeout", "SlowDown", "Throttling"}
_CREATING = ("put_object", "copy_object", "create_multipart_upload")
_ENCRYPTIONS = {"AES256": "AES256", "SSE-KMS": "aws:kms", "DSSE-KMS": "aws:kms:dsse"}
_KEYS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (for obs://, OBS_ACCESS_KEY_ID and "
    "OBS_SECRET_ACCESS_KEY), or Spark's fs.s3a or fs.obs keys, to ones that may list, read and "
    "write there."
)
_FIXES = {
    # The reply to a HEAD has no body, and so no other code.
    "400": "Renew the keys if they have expired. Otherwise check the endpoint and the region.",
    "NoSuchBucket": "Check the bucket's name and the endpoint, or create the bucket.",
    "RequestTimeTooSkewed": "Set this host's clock.",
    "KeyTooLongError": "Choose a shorter name.",
}
# Shared by all clients, since reading S3's description takes most of the time of making one.
_loader = loaders.create_loader(os.environ.get("AWS_DATA_PATH"))


class _NoKeys(Diagnosed):
    pass


class Rejection(Diagnosed):
    """A reply with an error status."""

    def __init__(self, reply: Reply) -> None:
        error = reply.get("Error", {})
        self.status: int = reply["ResponseMetadata"].get("HTTPStatusCode", 500)
        self.code: str = error.get("Code") or str(self.status)
        self.is_busy = self.status != 501 and (
            self.status in (408, 429) or self.status >= 500 or self.code in _BUSY_CODES
        )
        cause = f"{self.code}: {error.get('Message') or 'the store gave no reason'}"
        if self.is_busy or self.code == "NoSuchUpload":
            super().__init__(cause, "The store is busy or failing. Try again later.", final=False)
        else:
            is_denied = self.status in (401, 403) or "Token" in self.code
            default = _KEYS if is_denied else "Check the endpoint, the region and the addressing."
            super().__init__(cause, _FIXES.get(self.code, default), final=True)
            self.kind = AccessDenied if is_denied else self.kind


class Bucket:
    def __init__(self, name: str, profile: Profile) -> None:
        self.name = name
        self.is_obs = profile.is_obs
        self._profile = profile
        self._client, self._keys = _client(profile)

    def call(self, operation: str, **arguments: Any) -> Reply:
        """Retried here, since botocore would go on after the caller's deadline, and past no 429."""
        if operation in _CREATING:
            arguments |= _encryption(self._profile)
        if "Body" in arguments and not self.is_obs:
            # A bucket with Object Lock takes nothing without it.
            digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
            arguments["ContentMD5"] = base64.b64encode(digest).decode()
        return retry(partial(self._try, operation, arguments), partial(self._patience, self._keys))

    def head(self, key: str) -> Reply | None:
        try:
            return self.call("head_object", Key=key) if key else None
        except FileNotFoundError:
            return None

    def _patience(self, keys: object, error: Exception, number: int) -> float:
        """`keys` are those of the first try."""
        tries = _TRIES_IF_UNREACHABLE if isinstance(error, ConnectionError) else 1
        if isinstance(error, _NoKeys):
            tries = _TRIES_IF_NO_KEYS + 1 if self._renew(keys) else _TRIES_IF_NO_KEYS
        elif isinstance(error, Rejection):
            is_stale = number == 1 and error.status in (400, 403) and self._renew(keys)
            tries = _TRIES_IF_BUSY if error.is_busy or is_stale else 1
        return math.inf if number < tries else 0

    def _try(self, operation: str, arguments: dict[str, Any], number: int) -> Reply:
        """Also reads the reply's body, so that a break in it counts as a failed try."""
        # Only once: a store that takes every body and then fails is not getting on.
        if number == 1 and len(arguments.get("Body", b"")) > _PIECE_BYTES:
            arguments = arguments | {"Body": _ReportingBody(arguments["Body"])}
        try:
            reply: Reply = getattr(self._client, operation)(Bucket=self.name, **arguments)
            if "Body" in reply:
                reply["Body"] = b"".join(_reporting(reply["Body"]))
        except exceptions.ClientError as error:
            rejection = Rejection(error.response)
            if rejection.code in ("404", "NoSuchKey"):
                raise FileNotFoundError(errno.ENOENT, "No such key") from None
            raise rejection from None
        except exceptions.SSLError as error:
            fix = "Check the endpoint, or name your authority's certificate in AWS_CA_BUNDLE."
            raise Diagnosed(str(error), fix, final="CERTIFICATE" in str(error)) from None
        except _BROKEN_CONNECTION as error:
            raise ConnectionError(str(error)) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise _NoKeys("no keys were found", _KEYS, final=True) from None
        progress().advance()
        return reply

    def _renew(self, failed: object) -> bool:
        """Whether there are other keys now. A client keeps what botocore first found, even none."""
        if not any(self._profile.keys) and self._keys == failed:
            client, keys = _client(self._profile)
            if keys:
                self._client, self._keys = client, keys
        return self._keys != failed

    def pages(self, prefix: str, **arguments: Any) -> Iterator[Reply]:
        """OBS's parallel file systems have only the first version of the listing."""
        operation = "list_objects" if self.is_obs else "list_objects_v2"
        place: dict[str, str] = {}
        while True:
            page = self.call(operation, Prefix=prefix, **place, **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            place, last = _next_place(page, self.is_obs), place
            if place == last:
                raise OSError("the store keeps sending the same page of its listing")


def _encryption(profile: Profile) -> dict[str, str]:
    if not profile.encryption:
        return {}
    if not (method := _ENCRYPTIONS.get(profile.encryption.upper())) or profile.is_obs:
        raise Diagnosed(
            "Hadoop's settings ask for a kind of encryption that this client lacks",
            "On S3, set fs.s3a.encryption.algorithm to AES256, SSE-KMS or DSSE-KMS. Or give the "
            "bucket a default encryption, and unset the property.",
            final=True,
        )
    has_key = profile.encryption_key and method != "AES256"
    key = {"SSEKMSKeyId": profile.encryption_key} if has_key else {}
    return {"ServerSideEncryption": method, **key}


class _ReportingBody(io.BytesIO):
    """On a slow link, one part can take longer than the deadline."""

    def read(self, size: int | None = -1) -> bytes:
        progress().advance()
        return super().read(size)


def _reporting(body: Any) -> Iterator[bytes]:
    while piece := body.read(_PIECE_BYTES):
        progress().advance()
        yield piece


def _next_place(page: Reply, is_first_version: bool) -> dict[str, str]:
    if not is_first_version:
        return {"ContinuationToken": page["NextContinuationToken"]}
    keys = [item["Key"] for item in page.get("Contents", ())]
    prefixes = [item["Prefix"] for item in page.get("CommonPrefixes", ())]
    return {"Marker": page.get("NextMarker") or max(keys + prefixes)}


def _client(profile: Profile) -> tuple[Any, object]:
    """Also gives the keys that botocore found, if it had to look."""
    config = Config(
        signature_version="s3v4",
        s3={"addressing_style": profile.addressing},
        # OBS and many other stores refuse the trailing checksums that botocore sends by default.
        # The signature still covers each body's SHA-256.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"total_max_attempts": 1, "mode": "standard"},
        connect_timeout=10,
        max_pool_connections=_CONNECTIONS,
    )
    access_key, secret_key, token = (key or None for key in profile.keys)
    session = botocore.session.Session()
    session.register_component("data_loader", _loader)
    found = None if access_key else session.get_credentials()
    client = session.create_client(
        "s3",
        region_name=profile.region or None,
        endpoint_url=profile.endpoint or None,
        verify=None if profile.verify_tls else False,
        aws_access_key_id=access_key,
        aws_secret_access_key=secret_key,
        aws_session_token=token,
        config=config,
    )
    if profile.is_obs:
        # With encoded names, OBS's markers lead round in a circle.
        client.meta.events.unregister(
            "before-parameter-build.s3.ListObjects", handlers.set_list_objects_encoding_type_url
        )
    return client, found and found.get_frozen_credentials()


def _hide_keys(record: logging.LogRecord) -> bool:
    record.msg, record.args = settings.without_keys(record.getMessage()), ()
    return True


# At the DEBUG level these print each request's headers, and each error's body.
for _name in ("auth", "endpoint", "hooks", "parsers"):
    logging.getLogger(f"botocore.{_name}").addFilter(_hide_keys)

"""Errors as TensorFlow's status codes, and calls that ride out an outage."""

from collections.abc import Callable
from typing import TypeVar

from tfos_app import storage
from tfos_app.errors import SpecError, StorageError
from tfos_app.storage import settings
from tfos_app.storage.failures import AccessDenied, StorageRefused

T = TypeVar("T")

OK = 0
_UNKNOWN, _INVALID_ARGUMENT, _DEADLINE_EXCEEDED, _NOT_FOUND, _ALREADY_EXISTS = 2, 3, 4, 5, 6
_PERMISSION_DENIED, _RESOURCE_EXHAUSTED, _FAILED_PRECONDITION = 7, 8, 9
# No outage is "unavailable", which TensorFlow's strategies take for a lost peer and wait out.
_CODES: dict[type[Exception], int] = {
    FileNotFoundError: _NOT_FOUND,
    FileExistsError: _ALREADY_EXISTS,
    AccessDenied: _PERMISSION_DENIED,
    StorageRefused: _FAILED_PRECONDITION,
    StorageError: _DEADLINE_EXCEEDED,
    SpecError: _INVALID_ARGUMENT,
    OSError: _RESOURCE_EXHAUSTED,
}


def status_of(error: Exception) -> tuple[int, str]:
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), _UNKNOWN)
    return code, settings.without_keys(str(error) if code != _UNKNOWN else repr(error))


def retried(what: str, operation: Callable[[], T]) -> T:
    return storage.with_retries(operation, what, settings.timeout_s())

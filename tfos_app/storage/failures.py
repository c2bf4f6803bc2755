"""Turns each client's errors into ones that name the URI, the cause and a fix."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from tfos_app.errors import StorageError, TfosError
from tfos_app.storage import settings
from tfos_app.storage.uris import is_local


class StorageRefused(StorageError):
    """The store answered, and would give the same answer again."""


class AccessDenied(StorageRefused):
    pass


class Replaced(StorageError):
    """A file changed while it was being read."""


class Diagnosed(OSError):
    """From a store that knows its own errors. A `final` one would only repeat."""

    def __init__(self, cause: str, fix: str, *, final: bool) -> None:
        super().__init__(cause)
        self.fix = fix
        self.kind: type[StorageError] = StorageRefused if final else StorageError


class Changed(Diagnosed):
    def __init__(self) -> None:
        super().__init__("it was replaced while it was being read", "Read it again.", final=False)
        self.kind = Replaced


_ACCESS = "Choose a place that this user may use, or have its owner grant access."
_KIND = "A file stands where a folder is needed, or the reverse. Remove it or choose another path."
_NAME = "Choose another name. HDFS allows no ':' in one, and most stores no more than 255 bytes."
_SPACE = "Free some space or raise the quota, or choose another place."
_LOGIN = "Log in with kinit, and check that HADOOP_CONF_DIR holds the cluster's settings."
_DISKS = "Both paths must be on one disk. Copy the files instead."
_REACH = (
    "Check that the store is up and that this host can reach it; "
    "also check the address and HADOOP_CONF_DIR for HDFS, or the endpoint for S3 and OBS."
)

_REMOTE_ERROR = re.compile(r'\w*RPCError\("[\w.$]*?(\w+)", "(.*?)(?:"\))?$', re.DOTALL)
_REFUSED_BY_ERRNO = {
    errno.EACCES: _ACCESS,
    errno.EPERM: _ACCESS,
    errno.EROFS: _ACCESS,
    errno.ENAMETOOLONG: _NAME,
    errno.ELOOP: "Remove the loop of symbolic links.",
    errno.EXDEV: _DISKS,
}
# hdfs-native gives the server's exception only as text.
_REFUSED_BY_TEXT = {
    r"SIMPLE authentication is not|GSSAPIError|libgssapi|SASLError|NoSASLMechanism": _LOGIN,
    r"InvalidToken": "The delegation token has expired. Submit the job again, and it resumes.",
    r"AccessControlException|AuthorizationException|Permission denied": _ACCESS,
    r"InvalidPathException|Invalid path name|PathComponentTooLongException": _NAME,
}
_PASSING_BY_TEXT = {
    r"No space left|[Qq]uota ?[Ee]xceeded": _SPACE,
    r"SafeModeException": "Wait until the NameNode leaves safe mode.",
    r"could only be written to|DataTransferError|DataNode": (
        "Check that the DataNodes are up, have free space and can be reached from this host."
    ),
}


@contextmanager
def translated(action: str, uri: str) -> Iterator[None]:
    try:
        yield
    except TfosError:
        raise
    except FileNotFoundError:
        raise missing(uri) from None
    except BaseException as error:
        # A panic in Rust code arrives as a BaseException that cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        # Not chained, or the Java stack trace would be printed after all.
        raise _explain(error, action, uri) from None


def missing(uri: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or folder", uri)


def _explain(error: BaseException, action: str, uri: str) -> StorageError:
    cause = settings.without_keys(_cause(error))
    if isinstance(error, Diagnosed):
        return error.kind(f"Cannot {action} {uri}: {cause}. {error.fix}")
    refusal = _refusal(error, cause)
    default = "Check the disk and its mount." if is_local(uri) else _REACH
    fix = refusal or _match(_PASSING_BY_TEXT, cause) or default
    kind = AccessDenied if refusal == _ACCESS else StorageRefused if refusal else StorageError
    return kind(f"Cannot {action} {uri}: {cause}. {fix}")


def _cause(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error)
    text = re.split(r"(?:\n\s*|\\n\\t)at [\w.$/]+", text)[0]
    if "DatanodeInfoProto" in text:
        hosts = ", ".join(dict.fromkeys(re.findall(r"ip_addr: \W*([\w.:]+)", text)))
        return f"no DataNode served it (tried {hosts})"
    if remote := _REMOTE_ERROR.match(text):
        text = f"{remote[1]}: {remote[2]}".replace('\\"', '"').replace("\\n", " ")
    return " ".join(text.split()).rstrip(".") or type(error).__name__


def _refusal(error: BaseException, cause: str) -> str | None:
    if isinstance(error, NotADirectoryError | IsADirectoryError | FileExistsError):
        return _KIND
    if isinstance(error, PermissionError):
        return _ACCESS
    return _REFUSED_BY_ERRNO.get(getattr(error, "errno", 0)) or _match(_REFUSED_BY_TEXT, cause)


def _match(fixes: dict[str, str], cause: str) -> str | None:
    return next((fix for pattern, fix in fixes.items() if re.search(pattern, cause)), None)

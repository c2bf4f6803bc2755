"""The parts of a resolved URI. No URL parser is used: '?', '#' and '%' are plain characters."""

import posixpath
import re
from typing import NamedTuple

from tfos_app.errors import SpecError

# Hadoop also writes "file:/a" and "hdfs:/a".
_WITH_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(?://([^/]*)|(?=/))(.*)", re.DOTALL)


class Parts(NamedTuple):
    """The scheme and the authority are empty for a local path."""

    scheme: str
    authority: str
    path: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}" if self.scheme else self.path

    def at(self, path: str) -> str:
        """The URI of another absolute path in the same store."""
        return str(self._replace(path=posixpath.normpath("/" + path.lstrip("/"))))


def parse(text: str) -> Parts:
    match = _WITH_SCHEME.fullmatch(text)
    if match is None:
        return Parts("", "", text)
    return Parts(match[1].lower(), match[2] or "", match[3] or "/")


def split(uri: str) -> Parts:
    parts = parse(uri)
    if not parts.path.startswith("/") or parts.scheme == "file":
        raise SpecError(f"{uri!r} is not a resolved URI. Pass it through storage.resolve first.")
    return parts


def join(uri: str, *names: str) -> str:
    """The URI of `names` under `uri`. A name may hold slashes."""
    parts = split(uri)
    return parts.at("/".join((parts.path, *names)))


def parent(uri: str) -> str:
    """The folder that holds `uri`. A root is its own parent."""
    return join(uri, "..")


def basename(uri: str) -> str:
    return posixpath.basename(split(uri).path.rstrip("/"))


def is_local(uri: str) -> bool:
    return not split(uri).scheme

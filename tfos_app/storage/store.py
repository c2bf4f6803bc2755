"""What a kind of store must provide. Atomic writes, errors and retries are built on top."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, Protocol


@dataclass(frozen=True)
class Entry:
    """A file or a folder in a listing. A folder's size is 0."""

    uri: str
    name: str
    size: int
    is_dir: bool


class Status(NamedTuple):
    size: int
    is_dir: bool


class Store(Protocol):
    """One file system. Paths are absolute and literal, and methods raise the client's errors."""

    def status(self, path: str) -> Status:
        """Raises FileNotFoundError or NotADirectoryError if nothing is there."""

    def children(self, path: str) -> Iterable[tuple[str, Status]]:
        """The names in a folder, in any order."""

    def make_dirs(self, path: str) -> None: ...

    def remove(self, path: str) -> None:
        """Removes a file or a whole tree."""

    def rename(self, src: str, dst: str, *, replace: bool) -> None:
        """Without `replace`, raises FileExistsError if `dst` exists."""

    def open(self, path: str) -> BinaryIO:
        """A seekable stream."""

    def create(self, path: str) -> BinaryIO:
        """A new file in a folder that exists. Only `write` and `close` are used."""

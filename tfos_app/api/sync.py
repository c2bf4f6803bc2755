"""`sync`: a one-way copy of a tree between any two stores."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich import progress as bars
from rich.console import Console

from tfos_app.errors import SpecError
from tfos_app.spark import session
from tfos_app.spec import Timeouts, check_count
from tfos_app.storage import settings
from tfos_app.storage.files import FILES_AT_ONCE
from tfos_app.storage.mirror import Mirror, Pair

_MOST_THREADS = 64
_LINE_EVERY_S = 10


@dataclass(frozen=True)
class SyncResult:
    """What `sync` did.

    Attributes:
        copied: The URIs of the files that were written, or that a dry run would write.
        copied_bytes: Their total size.
        skipped: How many files were up to date, or vanished from the source meanwhile.
    """

    copied: tuple[str, ...]
    copied_bytes: int
    skipped: int


def sync(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    *,
    threads: int = FILES_AT_ONCE,
    dry_run: bool = False,
    verbose: bool = True,
    timeouts: Timeouts | None = None,
) -> SyncResult:
    """Copies the new and changed files under `src` to the same names under `dst`.

    Nothing is deleted, and each file appears whole or not at all. A marker such as `_SUCCESS` is
    copied after all other files.

    Args:
        src: A folder or one file, on any store.
        dst: What becomes its copy, on the same store or another.
        threads: How many files to copy at once, up to 64.
        dry_run: Only find out what would be copied.
        verbose: Show the progress on the standard error stream.
        timeouts: Its `storage_s` is how long a store may stay down. By default that is
            `TFOS_STORAGE_TIMEOUT_S`, or 60 seconds.

    Returns:
        The files that were copied, and how many were skipped.

    Raises:
        SpecError: An argument is wrong, `src` does not exist, the two paths overlap, or `dst`
            holds older parts of a table.
        StorageError: A store stayed down or refused, or a file stands where a folder must go.
    """
    check_count("threads", threads, 1)
    if threads > _MOST_THREADS:
        raise SpecError(f"threads must be at most {_MOST_THREADS}; got {threads}")
    spark = session.active_session()
    mirror = Mirror(threads, timeouts.storage_s if timeouts else settings.timeout_s(), dry_run)
    plan = mirror.plan(session.resolve(spark, src), session.resolve(spark, dst))
    with _meter(sum(pair.source.size for pair in plan.files), verbose) as report:
        copied = mirror.carry_out(plan, report)
    return SyncResult(
        tuple(sorted(pair.target for pair in copied)),
        sum(pair.source.size for pair in copied),
        len(plan.files) - len(copied),
    )


@contextlib.contextmanager
def _meter(total_bytes: int, verbose: bool) -> Iterator[Callable[[Pair, int], None]]:
    """A bar on a terminal or in a notebook, and a line now and then in a log."""
    console = Console(stderr=True, quiet=not verbose)
    is_live = verbose and (console.is_terminal or console.is_jupyter)
    columns = (bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn())
    bar = bars.Progress(*columns, bars.TimeRemainingColumn(), console=console)
    task, line_at = bar.add_task("sync", total=total_bytes), bar.get_time()
    reached, lock = dict[str, int](), threading.Lock()

    def report(pair: Pair, position: int) -> None:
        nonlocal line_at
        position = min(position, pair.source.size)  # it may have grown
        with lock:
            bar.advance(task, position - reached.get(pair.target, 0))
            reached[pair.target] = position
            if not is_live and bar.get_time() - line_at >= _LINE_EVERY_S:
                line_at = bar.get_time()
                console.out(f"{bar.tasks[0].completed:,.0f} of {total_bytes:,} bytes done")

    with bar if is_live else contextlib.nullcontext():
        yield report

"""What the driver shows and logs during an attempt."""

import logging
import sys
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any

import rich.console
import rich.progress

from tfos_app.control.messages import Progress
from tfos_app.runs.logs import LogWriter

_BAR_WIDTH = 20
_logger = logging.getLogger("tfos_app")


class Console:
    def __init__(self, log: LogWriter, show_progress: bool) -> None:
        self._log = log
        self._show_progress = show_progress
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> "Console":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if self._bar:
            self._bar.stop()
        self._log.close()

    def record(self, text: str) -> None:
        self._log.add(text)

    def warn(self, text: str) -> None:
        self.record(text)
        _logger.warning(text)

    def output(self, node: str, lines: Sequence[str]) -> None:
        for line in lines:
            self.record(f"[{node}] {line}")
        _print("\n".join(f"[{node}] {line}" for line in lines))

    def progress(self, report: Progress) -> None:
        title, figures = f"Epoch {report.epoch + 1}/{report.epochs}", _figures(report.logs)
        if report.epoch_done:
            bar = "=" * (_BAR_WIDTH * report.step // report.steps)
            line = f"{title} [{bar:{_BAR_WIDTH}}] {report.step}/{report.steps}  {figures}"
            self.record(line)
            if self._show_progress:
                _print(line)
        elif self._show_progress and (live := self._live_bar()):
            live.update(
                live.task_ids[0],
                description=title,
                completed=report.step,
                total=report.steps,
                figures=figures,
            )

    def _live_bar(self) -> rich.progress.Progress | None:
        if self._bar is None and sys.stdout.isatty():
            self._bar = rich.progress.Progress(
                rich.progress.TextColumn("{task.description}"),
                rich.progress.BarColumn(_BAR_WIDTH),
                rich.progress.MofNCompleteColumn(),
                rich.progress.TextColumn("{task.fields[figures]}", markup=False),
                console=rich.console.Console(),
                transient=True,
                refresh_per_second=4,
            )
            self._bar.add_task("", figures="")
            self._bar.start()
        return self._bar


def _figures(logs: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{key} {value:.4g}" for key, value in logs.items() if isinstance(value, float)
    )


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

"""The driver's program in cluster mode: runs the job, and sends its output to `tfos submit`.

Usage: tfos_driver.py REPORTS JOB.py ARGS..., each escaped. It runs on the archive's copy of the
library, which may be older than the submitter's, so it needs only `storage`.

A report is a whole file in REPORTS, and the names sort in the order of writing. Each attempt's
first report says that the driver runs, and its last holds the exit status. None holds a secret.
"""

import codecs
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, TextIO
from urllib.parse import quote, unquote

import javaproperties

from tfos_app import storage
from tfos_app.errors import TfosError
from tfos_app.storage import settings

_PAUSE_S = 1.0
_LAST_REPORT_S = 30
_MOST_UNSENT_PIECES = 256
_LONGEST_LINE = 1 << 16
_PROPERTIES = Path("__spark_conf__/__spark_conf__.properties")
_SECRET_NAME = re.compile(
    r"(?i)secret|password|token$|(access|account|api|encryption|private)[._-]?key"
)
# A shorter one may well be an ordinary word.
_SHORTEST_SECRET = 8
# A store's key that the job has set by itself, printed after its name.
_NAMED_KEY = re.compile(
    r"(?i)((?:access[._-]key(?:[_-]id)?|secret[._-]key|(?:session|security)[._-]token)"
    r"""(?:["']?[ \t]*[=:][ \t]*["']?|["'], *["']))[\w/+=-]{8,}"""
)


def secrets_in(values: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in values.items() if _SECRET_NAME.search(name)}


def _known_secrets() -> set[str]:
    text = _PROPERTIES.read_text("utf-8", "replace") if _PROPERTIES.exists() else ""
    properties = javaproperties.loads(text)
    named = [*secrets_in(properties).values(), *secrets_in(os.environ).values()]
    lines = (
        line.strip() for text in (*named, *settings.current().keys()) for line in text.split("\n")
    )
    return {line for line in lines if len(line) >= _SHORTEST_SECRET}


class Redactor:
    """Holds back a line until it ends, since a read may stop in the middle of a secret."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._held = ""

    def add(self, text: str) -> str:
        text = self._held + text
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - end > 2 * _LONGEST_LINE:
            text = self._hide(text)
            end = max(0, len(text) - _LONGEST_LINE)
        self._held = text[end:]
        return self._hide(text[:end])

    def rest(self) -> str:
        text, self._held = self._held, ""
        return self._hide(text)

    def _hide(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "<hidden>")
        return _NAMED_KEY.sub(r"\1<hidden>", text)


def escape(word: str) -> str:
    """YARN expands {{NAME}} and <LOG_DIR> in arguments, and its shell runs what is in backticks."""
    return quote(word, safe="/:=,@+ ", errors="surrogateescape")


class Reporter:
    """Writes numbered files, ATTEMPT-NUMBER.json, since not every store can append."""

    def __init__(self, folder: str) -> None:
        # As in container_e17_1410901177871_0001_01_000005.
        self._attempt = int(os.environ.get("CONTAINER_ID", "1_1").split("_")[-2])
        self._folder, self._numbers = folder, itertools.count()
        self._unsent: list[tuple[int, str]] = []
        secrets = _known_secrets()
        self._redactors = {to.fileno(): Redactor(secrets) for to in (sys.stdout, sys.stderr)}
        self._lock = threading.Lock()

    def copy(self, pipe: IO[bytes], to: TextIO) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := os.read(pipe.fileno(), 1 << 16):
            to.buffer.write(data)
            to.buffer.flush()
            with self._lock:
                if text := self._redactors[to.fileno()].add(decoder.decode(data)):
                    self._unsent.append((to.fileno(), text))

    def send(self, status: int | None, patience_s: float, *, always: bool) -> None:
        with self._lock:
            output, self._unsent = self._unsent, []
            if status is not None:
                output += [(number, each.rest()) for number, each in self._redactors.items()]
        if not output and not always:
            return
        name = f"{self._attempt:04d}-{next(self._numbers):09d}.json"
        report = json.dumps({"attempt": self._attempt, "output": output, "status": status}).encode()
        try:
            uri = storage.join(self._folder, name)
            storage.with_retries(lambda: storage.write_bytes(uri, report), "reporting", patience_s)
        except TfosError:
            # The job goes on, and the container's log has all of it.
            with self._lock:
                self._unsent[:0] = output[-_MOST_UNSENT_PIECES:]


def main() -> int:
    folder, *command = (unquote(word, errors="surrogateescape") for word in sys.argv[1:])
    reporter, pipe = Reporter(folder), subprocess.PIPE
    job = subprocess.Popen([sys.executable, "-u", *command], stdout=pipe, stderr=pipe)
    # YARN signals the whole process group, and the job may be writing its checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    copiers = [
        threading.Thread(target=reporter.copy, args=pair, daemon=True)
        for pair in ((job.stdout, sys.stdout), (job.stderr, sys.stderr))
    ]
    for copier in copiers:
        copier.start()
    reporter.send(None, _LAST_REPORT_S, always=True)
    while job.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(_PAUSE_S)
        reporter.send(None, _LAST_REPORT_S, always=False)
    deadline = time.monotonic() + _PAUSE_S
    for copier in copiers:
        copier.join(max(0, deadline - time.monotonic()))
    status = job.returncode if job.returncode >= 0 else 128 - job.returncode
    reporter.send(status, _LAST_REPORT_S, always=True)
    return status


if __name__ == "__main__":
    sys.exit(main())

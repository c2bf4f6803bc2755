"""Write gigabytes of summaries to S3: through SummaryWriter, and as one growing file.

The exit status is 1 if a step is missing from the store. A missed target is only reported.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import random
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

import tfos_app as tfos
from benchmarks import machine
from tfos_app import storage

MB = 1 << 20
STEPS_PER_MB = 4
SAMPLE_EVERY_S = 0.05


@dataclass(frozen=True)
class Sample:
    at: float
    sent: int
    memory: int
    disk: int


class Meter:
    """Counts the bytes that leave through HTTP, headers and retries included."""

    def __init__(self, local: Path) -> None:
        self._local, self._sent, self._lock = local, 0, threading.Lock()
        self.samples: list[Sample] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        send, ended = http.client.HTTPConnection.send, threading.Event()

        def counting(connection: http.client.HTTPConnection, data: bytes) -> None:
            send(connection, data)
            with self._lock:
                self._sent += len(data)

        def keep_sampling() -> None:
            while not ended.wait(SAMPLE_EVERY_S):
                self._sample()

        sampler = threading.Thread(target=keep_sampling)
        with mock.patch.object(http.client.HTTPConnection, "send", counting):
            self._sample()
            sampler.start()
            try:
                yield
            finally:
                ended.set()
                sampler.join()
                self._sample()

    def _sample(self) -> None:
        disk = 0
        for root, _, names in os.walk(self._local):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    disk += os.stat(Path(root, name)).st_blocks * 512
        memory = psutil.Process().memory_info().rss
        self.samples.append(Sample(time.perf_counter(), self._sent, memory, disk))


def write_tenths(steps: int, after_step: Callable[[int], None] = lambda _: None) -> list[float]:
    """A scalar and an image's worth of random bytes in each step. Returns when each tenth ended."""
    import tensorflow as tf

    blob, ends = tf.constant(random.Random(0).randbytes(MB // STEPS_PER_MB)), []
    for tenth in range(10):
        for step in range(steps * tenth // 10, steps * (tenth + 1) // 10):
            tf.summary.scalar("loss", 1 / (1 + step), step)
            tf.summary.write("blob", blob, step)
            after_step(step)
        ends.append(time.perf_counter())
    return ends


def rolling(uri: str, steps: int, local: Path, roll_mb: int) -> list[float]:
    with tfos.SummaryWriter(uri, roll_mb=roll_mb, local_dir=local) as writer, writer.as_default():
        return write_tenths(steps)


def growing(uri: str, steps: int, local: Path, roll_mb: int) -> list[float]:
    """TensorFlow's own writer, whose one file is uploaded again wherever ours would roll."""
    import tensorflow as tf

    writer = tf.summary.create_file_writer(str(local))

    def flush_if_due(step: int) -> None:
        if (step + 1) % (roll_mb * STEPS_PER_MB) == 0 or step + 1 == steps:
            writer.flush()
            storage.upload(local, uri)

    with writer.as_default():
        return write_tenths(steps, flush_if_due)


def stored_steps(uri: str) -> list[int]:
    """As TensorBoard's reader finds them, one file at a time."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    steps = []
    for entry in storage.list_dir(uri):
        with tempfile.TemporaryDirectory() as folder:
            storage.download(entry.uri, copy := Path(folder, entry.name))
            for event in LegacyEventFileLoader(str(copy)).Load():
                steps += [event.step for value in event.summary.value if value.tag == "blob"]
    return steps


def measure(contender: Callable[..., list[float]], uri: str, mb: int, roll_mb: int) -> dict:
    with tempfile.TemporaryDirectory() as local:
        meter = Meter(Path(local))
        with meter.running():
            loop_ends = contender(uri, mb * STEPS_PER_MB, Path(local), roll_mb)
    samples = meter.samples
    began, ended = samples[0].at, samples[-1].at
    # The growing file's loop does its own uploads. Ours is done with a tenth once that is sent.
    sent_ends = [
        next((s.at for s in samples if s.sent >= mb * MB * n / 10), ended) for n in range(1, 10)
    ]
    ends = [*sent_ends, ended] if contender is rolling else loop_ends
    spans = list(itertools.pairwise([began, *ends]))
    return {
        "MB written": mb,
        "seconds": round(ended - began, 2),
        "seconds to store each tenth": [round(end - start, 2) for start, end in spans],
        "last tenth / first": round((ends[-1] - ends[-2]) / max(ends[0] - began, 1e-9), 2),
        "seconds in the loop, by tenth": [
            round(end - start, 2) for start, end in itertools.pairwise([began, *loop_ends])
        ],
        "peak memory in MB, by tenth": [
            max((s.memory for s in samples if start <= s.at <= end), default=0) // MB
            for start, end in spans
        ],
        "peak local disk in MB": max(sample.disk for sample in samples) // MB,
        "bytes sent / written": round(samples[-1].sent / (mb * MB), 3),
        "files": len(storage.list_dir(uri)),
        "every step once and in order": stored_steps(uri) == list(range(mb * STEPS_PER_MB)),
    }


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.summaries", description=__doc__)
    add = parser.add_argument
    add("uri", help="an s3:// or obs:// folder; a new one is made inside, and removed")
    add("--mb", type=size, default=4096, help="through SummaryWriter (default: %(default)s)")
    add("--growing-mb", type=size, default=640, help="as one file (default: %(default)s)")
    add("--roll-mb", type=size, default=64, help="between uploads (default: %(default)s)")
    return parser


def size(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    options = parser().parse_args(argv)
    if not options.uri.startswith(("s3://", "s3a://", "obs://")):
        parser().error("bytes are counted on HTTP, so give an s3:// or obs:// folder")
    root, results = storage.join(storage.resolve(options.uri), uuid.uuid4().hex), {}
    try:
        # Loads TensorFlow and connects, which would otherwise flatter the ratio of the tenths.
        with tempfile.TemporaryDirectory() as local:
            rolling(f"{root}/warm-up", options.roll_mb * STEPS_PER_MB, Path(local), options.roll_mb)
        for contender, mb in ((rolling, options.mb), (growing, options.growing_mb)):
            uri = f"{root}/{contender.__name__}"
            results[contender.__name__] = measure(contender, uri, mb, options.roll_mb)
    finally:
        storage.remove(root)
    for title, facts in ({"machine": machine.describe(with_peers=False)} | results).items():
        print(title, *(f"  {name}: {json.dumps(fact)}" for name, fact in facts.items()), sep="\n")
    return 0 if all(each["every step once and in order"] for each in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

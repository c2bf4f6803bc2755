"""The real shuffle and row cache, with a thread for each node and no sockets."""

import contextlib
import math
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from tfos_app.data.feed import cache, order, sorting, spool
from tfos_app.data.feed.cache import RowCache, Staging
from tfos_app.data.feed.partition import with_origins
from tfos_app.data.feed.shard import Shard
from tfos_app.data.feed.shuffle import Shuffler, Wave
from tfos_app.data.selection import Selection

EVERYTHING = Selection(everything=True)


class WatchedCache(RowCache):
    peak = 0

    def try_keep(self, *arguments):
        kept = super().try_keep(*arguments)
        with contextlib.suppress(FileNotFoundError):
            self.peak = max(self.peak, sum(path.stat().st_size for path in self.folder.iterdir()))
        return kept


@contextlib.contextmanager
def small_buffers():
    """So that a few hundred rows make many runs, merges, files, blocks and windows."""
    with (
        mock.patch.multiple(
            sorting, RUN_BYTES=6000, PAGE_BYTES=300, _RUNS_AT_ONCE=10, _ROUND_BYTES=3000
        ),
        mock.patch.object(sorting, "_PIECE_BYTES", 3000),
        mock.patch.multiple(spool, _HELD_BYTES=2000, _PAGE_BYTES=3000),
        mock.patch.multiple(order, BLOCK_BYTES=600, WINDOW_BYTES=2400),
        mock.patch.object(cache, "FILE_BYTES", 3000),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield Path(folder)


def shards_of(waves, plan, folder, limit=math.inf):
    """Runs the real shuffle, with a thread for each node. A wave is a list of lists of batches."""
    folder, nodes = Path(tempfile.mkdtemp(dir=folder)), range(plan.workers + bool(plan.copy_to))
    numbers = iter(range(sum(map(len, waves))))
    waves = [{next(numbers): piece for piece in wave} for wave in waves]

    def send(position, message):
        shufflers[position].accept(pickle.loads(pickle.dumps(message)))

    def read(node, number):
        own = [item for n, item in enumerate(waves[number].items()) if n % plan.workers == node]
        batches = (each for piece in reversed(own) for each in with_origins(*piece))
        return plan.split(batches, number, len(waves) - 1)

    def run(node):
        try:
            own = [
                Wave(partial(read, node, n), is_uneven=len(wave) < plan.workers)
                for n, wave in enumerate(waves)
            ]
            for held in shufflers[node].shuffle(plan, own):
                held.publish(folder / str(node))
        except ConnectionAbortedError:
            return None  # another node's error is the cause
        except Exception:
            for each in shufflers:
                each.close()
            raise
        held.pages.fetch(caches[node])
        return Shard.open(held.dataset, caches[node], folder / str(node), pytest.fail).whole

    for node in nodes:
        (folder / f"{node}/rows").mkdir(parents=True)
    caches = [
        WatchedCache(folder / f"{n}/rows", limit, Staging(str(folder / f"staged-{n}"), 5))
        for n in nodes
    ]
    shufflers = [Shuffler(caches[node], node, 1, send) for node in nodes]
    # The tests compare numbers of workers, and so also ranking with tickets and without.
    narrow = mock.patch("tfos_app.data.feed.shuffle._NARROW_BYTES", 1000 if plan.workers % 2 else 0)
    with narrow, ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(run, nodes))


def listed(shard, parts):
    batches = [part.batch(shard.dataset.schema) for part in parts]
    return [
        dict(zip(b, row, strict=True))
        for b in batches
        for row in zip(*(a.tolist() for a in b.values()), strict=True)
    ]

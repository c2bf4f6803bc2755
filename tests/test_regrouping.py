"""Rows through losses and changes of size: the real feed, with a thread for each agent."""

import functools
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import tfos_app as tfos
from tests.feeding import EVERYTHING, listed, small_buffers
from tests.models import as_file
from tfos_app.cluster import messages, needs
from tfos_app.cluster.channel import Secret
from tfos_app.cluster.controller.feed import Feed
from tfos_app.cluster.controller.job import Job
from tfos_app.cluster.controller.survivors import places_of
from tfos_app.cluster.node.feeder import ROWS, Feeder, cache_of
from tfos_app.cluster.topology import EVALUATOR, nodes_of
from tfos_app.data.feed.cache import Staging
from tfos_app.data.feed.partition import Partitioner, with_origins
from tfos_app.data.feed.shard import Shard
from tfos_app.data.sources import Source
from tfos_app.runs.folder import RunFolder

MOST, BATCH_SIZE = 4, 6
COLUMNS = {"id": np.arange(120), "x": np.arange(120) % 7 / 2}


class Attempts:
    def __init__(self, folder, is_files, cache_gb):
        self._folder, self._number, self.feeders = folder, 0, {}
        cluster = tfos.Cluster((1, MOST), evaluator=True, cache_gb=cache_gb)
        plan = Partitioner("train", EVERYTHING, 1, 0, BATCH_SIZE, copy_to=1)
        data = str(as_file(folder / "rows.parquet", COLUMNS)) if is_files else object()
        run = RunFolder(tempfile.mkdtemp(dir=folder), 5)
        self.feed = Feed(Job(b"", cluster, run, 0, needs.FIT, [Source(plan, data)]))

    def run(self, size, lost=()):
        """Each node's rows."""
        feed, self._number = self.feed, self._number + 1
        feed.resize(size)
        cluster, nodes = feed.job.cluster, nodes_of(feed.job.cluster)
        places = places_of([node for node in self.feeders if node not in lost], cluster)
        stays = feed.take_over(places)
        earlier = {new: self.feeders[old] for old, new in places.items() if stays}
        config = messages.AttemptConfig(
            ("", 0), Secret(), cluster, self._number, "", feed.staging, needs.FIT
        )
        reports = {node: [] for node in nodes}
        self.feeders = {n: self._feeder(config, n, reports[n], earlier.get(n)) for n in nodes}
        if not stays and feed.payloads():
            plan = feed.job.sources[0].partitioner
            for part in plan.split(with_origins(0, [COLUMNS])):
                self.feeders[nodes[0]].accept(part)
        with ThreadPoolExecutor(len(nodes)) as pool:
            list(pool.map(self._fill, nodes, feed.assignments()))
        feed.note_cached([reports[node][-1] for node in nodes])
        return {n: self._rows_of(config, n, reports[n][-1].datasets["train"]) for n in nodes}

    def _feeder(self, config, node, reports, earlier):
        def send(position, message):
            peer = self.feeders[nodes_of(config.cluster)[position]]
            peer.accept(pickle.loads(pickle.dumps(message)))

        scratch = earlier._scratch if earlier else Path(tempfile.mkdtemp(dir=self._folder))
        feeder = Feeder(config, node, scratch, reports.append, earlier)
        feeder._shuffler._send = send
        feeder.delivered.set()
        return feeder

    def _fill(self, node, assignments):
        try:
            self.feeders[node].run(messages.Formed({}, assignments))
        except Exception:
            for each in self.feeders.values():
                each.close()
            raise

    def _rows_of(self, config, node, dataset):
        scratch = self.feeders[node]._scratch
        cache = cache_of(config, node, scratch, print, lambda: None)
        shard = Shard.open(dataset, cache, scratch, lambda: None)
        assert {path.name for path in (scratch / ROWS).iterdir()} <= set(shard.held.pages.files)
        return replace(shard.dataset, stored_as=""), listed(shard, shard.shuffled(0, 1))


@functools.cache
def fresh(size):
    with small_buffers() as folder:
        return Attempts(folder, False, None).run(size)


SIZES = st.integers(1, MOST)
LOSSES = st.sets(st.sampled_from(nodes_of(tfos.Cluster(MOST, evaluator=True))), max_size=2)


@settings(max_examples=20)
@given(
    st.booleans(),
    st.sampled_from([None, 1e-6]),
    SIZES,
    st.lists(st.tuples(SIZES, LOSSES), max_size=4),
)
def test_every_node_gets_the_rows_of_a_fresh_start(is_files, cache_gb, first, changes):
    with small_buffers() as folder:
        attempts = Attempts(folder, is_files, cache_gb)
        attempts.run(first)
        for size, lost in changes:
            assert attempts.run(size, lost) == fresh(size)


def test_only_a_lost_nodes_rows_come_from_the_store():
    def folders_read(size, lost=()):
        with mock.patch.object(Staging, "read", autospec=True, side_effect=Staging.read) as read:
            attempts.run(size, lost)
        return {Path(call.args[0].uri).name for call in read.call_args_list}

    with small_buffers() as folder:
        attempts, second = Attempts(folder, False, None), nodes_of(tfos.Cluster(3))[1]
        attempts.run(3)
        assert folders_read(3, [second]) == folders_read(2, [second]) == {"worker-1"}
        assert folders_read(3) == folders_read(4) == set()
        assert folders_read(4, [EVALUATOR]) == {"evaluator-0"}

"""The kernel, the sums between hosts and the calls of a ps, each against NumPy."""

import math
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, product
from operator import itemgetter
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.commands import ROOT, run, with_sanitizers
from tfos_app.cluster import channel
from tfos_app.cluster.node.client import PeerLost
from tfos_app.cluster.topology import workers_of
from tfos_app.spec import Cluster
from tfos_app.training.embeddings.neighbours import NeighbouringOwners
from tfos_app.training.exchange import kernel, rpc
from tfos_app.training.exchange.links import Link, complete
from tfos_app.training.exchange.network import Network, hops, neighbours

NODES = workers_of(Cluster(2))


@pytest.mark.full
@pytest.mark.parametrize("sanitized", [False, True], ids=["as installed", "sanitized"])
def test_the_kernel_equals_numpy(tmp_path, sanitized):
    library, env = kernel.library_path(kernel.SOURCE), dict(os.environ)
    if sanitized:
        library, env = with_sanitizers(kernel.SOURCE, tmp_path)
    done = run(sys.executable, "-m", "tests.kernel_check", library, cwd=ROOT, env=env)
    assert "equal to NumPy" in done


@given(st.integers(2, 4), st.lists(st.sampled_from([0, 1, 7, 5000, 70_000]), max_size=6))
def test_neighbours_get_their_own_answers_at_any_size(workers, sizes):
    meeting, regions, told = threading.Barrier(workers, timeout=20), [None] * workers, []

    def work(rank):
        def gather(own):
            regions[rank] = own
            meeting.wait()
            return regions

        def answer(asker, method, values):
            if method == "note":
                told.append((rank, asker, values.sum()))
            return values * (rank + 1) + asker

        owner = SimpleNamespace(index=rank, owners=workers, answer=answer)
        owners = NeighbouringOwners(owner, meeting.wait, SimpleNamespace(gather=gather))
        for size in sizes:
            given = [np.arange(size * ((rank + n) % 3))[:: 1 + n % 2] for n in range(workers)]
            for n, found in enumerate(owners.ask("scale", [(each,) for each in given])):
                assert np.array_equal(found, given[n] * (n + 1) + rank)
        owners.tell("note", [(np.full((2, 1), 10 * rank + n),) for n in range(workers)])
        return len(told)

    assert on_each(work, range(workers)) == [workers**2] * workers
    pairs = product(range(workers), repeat=2)
    assert sorted(told, key=itemgetter(0)) == [(n, r, 2 * (10 * r + n)) for n, r in pairs]
    for region in chain(*regions):
        os.close(region.descriptor)


def linked():
    arrived, secret = queue.SimpleQueue(), channel.Secret()
    listener = socket.create_server(("127.0.0.1", 0))
    with channel.serve(listener, secret, arrived.put):
        near = channel.connect(listener.getsockname(), secret, 10)
        return Link(near, NODES[1]), Link(arrived.get(timeout=10), NODES[0])


@cache
def networks(hosts):
    links = [{} for _ in range(hosts)]
    for host in range(hosts):
        for peer in (peer for peer in neighbours(host, hosts) if peer > host):
            links[host][peer], links[peer][host] = linked()
    return [Network(links[host], host, hosts) for host in range(hosts)]


def on_each(function, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        return list(pool.map(function, *arguments, timeout=60))


@given(
    st.integers(2, 9),
    st.integers(0, 40) | st.sampled_from([65_536, 300_001]),
    st.sampled_from(["float32", "float64"]),
)
def test_hosts_get_one_sum_and_all_rows(hosts, size, dtype):
    random = np.random.default_rng(size)
    parts = random.normal(size=(hosts, size)).astype(dtype)
    before, totals = parts.copy(), on_each(Network.sum_arrays, networks(hosts), parts)
    assert len({total.tobytes() for total in totals}) == 1 and np.array_equal(parts, before)
    np.testing.assert_allclose(totals[0], parts.sum(0, "float64"), 0, 20 * np.finfo(dtype).eps)
    rows = [part[: 2 * random.integers(size // 2 + 1)].reshape(-1, 2) for part in parts]
    for whole in on_each(Network.gather_arrays, networks(hosts), rows):
        assert np.array_equal(whole, np.concatenate(rows))


def test_the_hops_are_few_and_send_no_more_than_a_ring():
    for hosts in range(2, 300):
        assert len(hops(hosts)) == math.ceil(math.log2(hosts))
        assert sum(blocks for _, blocks in hops(hosts)) == hosts - 1


def test_a_bucket_leaves_before_the_next_is_computed():
    near, far = networks(2)

    first_is_summed = threading.Event()

    def other_host():
        for size in (3, 4):
            far.sum_arrays(np.ones(size, "float32"))
            first_is_summed.set()

    def slow_layer():
        return np.full(4, first_is_summed.wait(20), "float32")

    def backward_pass():
        yield tf.fill([3], 2.0)
        yield tf.ensure_shape(tf.numpy_function(slow_layer, [], tf.float32), [4])

    threading.Thread(target=other_host, daemon=True).start()
    totals = tf.function(lambda: near.sum_all(backward_pass()), autograph=False)()
    assert [total.numpy().tolist() for total in totals] == [[3] * 3, [2] * 4]


@pytest.mark.parametrize("nesting", ["branch", "call"])
def test_a_nested_exchange_is_not_overtaken(nesting):
    near, far = networks(2)
    weight, order = tf.Variable(1.0), []

    def other_host():
        order.extend(far.sum_arrays(np.zeros(1, "float32"))[0] for _ in range(2))

    def late():
        time.sleep(0.2)
        return np.ones(1, "float32")

    def first():
        return near.sum(weight * tf.ensure_shape(tf.numpy_function(late, [], tf.float32), [1]))

    def step(is_due):
        nested = tf.function(first, autograph=False)
        one = nested() if nesting == "call" else tf.cond(is_due, first, lambda: tf.zeros(1))
        return one, near.sum(tf.constant([2.0]))

    (thread := threading.Thread(target=other_host, daemon=True)).start()
    tf.function(step, autograph=False)(tf.constant(True))
    thread.join(20)
    assert order == [1, 2]


def test_a_changed_record_and_a_closed_link_are_errors():
    near, far = linked()
    near._socket.sendall(bytes(8 + channel.TAG_BYTES))
    with pytest.raises(ConnectionAbortedError, match="worker:0 sent was changed"):
        complete(far.receiving([np.zeros(1)]))
    near._socket.close()
    with pytest.raises(PeerLost, match="worker:0"):
        complete(far.receiving([np.zeros(1)]))


def serving(function):
    (near, far), server = linked(), rpc.Server()
    # Untraced: its caller is in this process too, and may hold the only thread of the pool.
    server._functions["call"] = function
    threading.Thread(target=server.answer, args=(far,), daemon=True).start()
    return near


def test_calls_carry_every_type_and_shape_to_several_servers():
    arrays = [np.array(3), np.zeros((0, 2), "float32"), np.ones((700, 300)), np.ones(2, "float16")]
    arrays += [np.full(3, 1.5, ml_dtypes.bfloat16), np.arange(4, dtype="uint8")]
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in arrays]
    links = [serving(lambda *given, n=n: [each * n for each in given]) for n in (2, 4)]

    def call_both():
        given = [*map(tf.constant, arrays)]
        return rpc.request_in_graph([rpc.Call(link, "call", given, specs) for link in links])

    for factor, results in zip((2, 4), tf.function(call_both, autograph=False)(), strict=True):
        for result, array in zip(results, arrays, strict=True):
            assert result.dtype == array.dtype and np.array_equal(result, array * factor)


@pytest.mark.full
@pytest.mark.extra
def test_a_call_of_more_than_two_gigabytes():
    values = np.zeros(2**29 + 1, "float32")
    values[-1] = 7
    link = serving(lambda given: [given[-2:] + 1])
    assert rpc.request([rpc.Call(link, "call", [values])])[0][0].tolist() == [1, 8]


def test_memory_is_shared_under_a_python_from_conda():
    program = """
import os
vars(os).pop("memfd_create", None)
from tfos_app.storage.hadoop import tokens
from tfos_app.system import memory_files
tokens.install("dG9rZW4=")
print(memory_files.ARE_AVAILABLE, open(os.environ[tokens.FILE_VARIABLE]).read())
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"True token\n"

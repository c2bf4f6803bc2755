"""TensorFlow on our stores. The local disk, which TensorFlow serves itself, is the model."""

import itertools
import mmap
import os
import random
import signal
import socket
import sys
import threading

import numpy as np
import psutil
import pytest
import tensorflow as tf

import tfos_app as tfos
from tests import processes, stores
from tests.commands import PYTHONPATH, run
from tests.curves import curves, steps
from tests.s3_proxy import Proxy, error
from tfos_app import storage
from tfos_app.filesystem import folders, plugin, readers
from tfos_app.storage import deadlines, files
from tfos_app.storage.stores.s3 import store as s3_store
from tfos_app.system.processes import wait_until

gfile, errors = tf.io.gfile, tf.errors
REMOTE = [pytest.param(kind, marks=pytest.mark.full) for kind in ("hdfs", "s3")]
HELPER = "tfos_app.filesystem.server"


def kill_the_helper():
    processes.send(helpers := processes.descendants(HELPER), signal.SIGKILL)
    psutil.wait_procs(helpers, 30)


@pytest.fixture(params=["local", *REMOTE])
def root(request):
    uri = stores.fresh_folder(request, request.param)
    tfos.register_filesystems()
    gfile.makedirs(uri)
    return uri


def write(uri, data="x", mode="w"):
    with gfile.GFile(uri, mode) as file:
        file.write(data)


def read(uri):
    with gfile.GFile(uri) as file:
        return file.read()


def test_files_are_written_flushed_appended_and_replaced(root):
    with gfile.GFile(uri := f"{root}/é #%20 '$.txt", "w") as file:
        file.write("one\n")
        file.flush()
        assert read(uri) == "one\n" and file.tell() == 4
        file.write("two\n")
    write(uri, "three", "a")
    assert list(gfile.GFile(uri)) == ["one\n", "two\n", "three"]
    assert (gfile.stat(uri).length, gfile.stat(uri).is_directory) == (13, False)
    assert gfile.stat(uri).mtime_nsec > 1.6e18 and gfile.stat(root).is_directory
    write(uri, "")
    write(f"{root}/new", "made", "a")
    assert (read(uri), read(f"{root}/new")) == ("", "made")
    gfile.GFile(f"{root}/dropped", "w").write("never closed")
    assert tf.io.read_file(f"{root}/dropped") == "never closed"


def test_reads_at_any_place(root):
    write(uri := f"{root}/large", data := stores.LARGE, "wb")
    chance = random.Random(0)
    with gfile.GFile(uri, "rb") as file:
        for _ in range(30):
            file.seek(at := chance.randrange(len(data) + 1))
            for count in (chance.choice([1, 1000, 2**18, 2**20, 2**21 + 1]) for _ in range(3)):
                assert file.read(count) == data[at : at + count]
                at = min(len(data), at + count)


def test_reads_that_go_on_for_long_and_then_jump(root):
    chance = random.Random(0)
    write(uri := f"{root}/long", data := chance.randbytes((24 << 20) + 5), "wb")
    with gfile.GFile(uri, "rb") as file:
        for at in (0, 1 << 20, 20 << 20, *(chance.randrange(len(data)) for _ in range(6)), 0):
            file.seek(at)
            assert (file.read(count := chance.randrange(8 << 20)) == data[at : at + count]) is True
        assert (file.read() == data[count:]) is True


def test_a_reader_rides_out_failures_that_are_further_apart_than_its_deadline(
    tmp_path, monkeypatch
):
    chance, calls, real = random.Random(0), itertools.count(1), files._Reader._read_at
    (path := tmp_path / "file").write_bytes(data := chance.randbytes(300_000))
    hours = []

    def flaky(*arguments):
        if next(calls) % 5 == 0:
            raise ConnectionResetError("the store is down")
        hours.append(1)
        return real(*arguments)

    monkeypatch.setattr(files._Reader, "_read_at", flaky)
    monkeypatch.setattr(deadlines.clock, "now", lambda: 3600 * len(hours))
    monkeypatch.setattr(deadlines.clock, "sleep", lambda _: None)
    reader, at = readers.Reader(str(path), window := mmap.mmap(-1, 4096)), 0
    for _ in range(400):
        size = reader.read(at)
        assert window[:size] == data[at : at + 4096]
        at = at + size if size and chance.random() < 0.9 else chance.randrange(len(data) + 9)
    reader.abandon()


def test_a_jump_is_not_failed_by_what_was_being_fetched_ahead(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(data := random.Random(0).randbytes(1000))
    is_stuck, real = threading.Event(), files._Reader._read_at

    def damaged(stream, position, count):
        if position != 20:
            return real(stream, position, count)
        is_stuck.set()
        wait_until(lambda: reader._fetched_until == 500, 30)
        raise tfos.SpecError("no other try would help")

    monkeypatch.setattr(files._Reader, "_read_at", damaged)
    reader = readers.Reader(str(path), window := mmap.mmap(-1, 10))
    assert reader.read(0) == reader.read(10) == 10 and is_stuck.wait(30)
    assert reader.read(500) == 10 and window[:] == data[500:510]
    reader.abandon()


def test_folders(root):
    gfile.makedirs(f"{root}/a/b")
    gfile.makedirs(f"{root}/a/b/")
    gfile.mkdir(f"{root}/empty")
    gfile.mkdir(f"{root}/empty")
    write(f"{root}/a/b/file")
    assert sorted(gfile.listdir(root)) == ["a", "empty"] and gfile.listdir(f"{root}/empty") == []
    assert [(d, f) for _, d, f in gfile.walk(f"{root}/a")] == [(["b"], []), ([], ["file"])]
    gfile.rename(f"{root}/a", f"{root}/moved")
    gfile.copy(f"{root}/moved/b/file", f"{root}/copy")
    write(f"{root}/other", "y")
    gfile.rename(f"{root}/other", f"{root}/copy", overwrite=True)
    assert (read(f"{root}/copy"), read(f"{root}/moved/b/file")) == ("y", "x")
    gfile.remove(f"{root}/moved/b/file")
    assert gfile.isdir(f"{root}/moved/b") and not gfile.isdir(f"{root}/copy")
    gfile.rmtree(f"{root}/moved")
    assert sorted(gfile.listdir(root)) == ["copy", "empty"] and not gfile.exists(f"{root}/a")


def test_an_open_file_follows_a_rename_and_a_removal(root):
    with gfile.GFile(f"{root}/draft", "wb") as file, gfile.GFile(f"{root}/gone", "w") as gone:
        for size in (9 << 20, 1000):
            file.write(bytes(size))
            file.flush()
        gfile.rename(f"{root}/draft", f"{root}/final")
        assert gfile.stat(f"{root}/final").length == (9 << 20) + 1000
        file.write(b"more")
        gone.write("x")
        gfile.remove(f"{root}/gone")
        gone.write("y")
    assert gfile.listdir(root) == ["final"]
    assert gfile.stat(f"{root}/final").length == (9 << 20) + 1004


def test_a_fork_reads_its_parents_file_and_leaves_it_alone(root):
    def read_the_end():
        reader.seek(3_000_000)
        os._exit(reader.read() != stores.LARGE[3_000_000:])

    write(f"{root}/large", stores.LARGE, "wb")
    with gfile.GFile(f"{root}/large", "rb") as reader:
        assert reader.read(2_000_000) == stores.LARGE[:2_000_000]
        assert stores.in_fork(read_the_end) == 0
        assert reader.read() == stores.LARGE[2_000_000:]


@pytest.mark.full
def test_a_reader_never_joins_two_versions(s3):
    tfos.register_filesystems()
    storage.write_bytes(uri := f"{s3}/file", b"a" * (40 << 20))
    with gfile.GFile(uri, "rb") as file:
        file.read(1)
        storage.write_bytes(uri, b"b" * (40 << 20))
        with pytest.raises(errors.FailedPreconditionError, match="was replaced"):
            file.read()


@pytest.mark.full
def test_a_write_whose_failure_nobody_heard_fails_the_node(s3):
    tfos.register_filesystems()
    write(f"{s3}/file")
    gfile.GFile(f"{s3}/file/under", "w").write("dropped, and never closed")
    with pytest.raises(tfos.StorageError, match="file/under"):
        plugin.settle()
    plugin.settle()
    (file := gfile.GFile(f"{s3}/file/under", "w")).write("closed twice")
    for _ in range(2):
        with pytest.raises(errors.FailedPreconditionError):
            file.close()


def test_patterns(root):
    for name in ("a/part-0", "a/part-1", "a/_SUCCESS", "b/part-0", "b/x*"):
        gfile.makedirs(f"{root}/{name[0]}")
        write(f"{root}/{name}")
    wanted = {
        "*/part-0": ["a/part-0", "b/part-0"],
        "a/part-?": ["a/part-0", "a/part-1"],
        "a/part-[^0]": ["a/part-1"],
        "[!a]/*": ["b/part-0", "b/x*"],
        "*": ["a", "b"],
        r"b/x\*": ["b/x*"],
        "a/part-0": ["a/part-0"],
        "a/absent": [],
        "a/part-0/*": [],
    }
    found = {pattern: sorted(gfile.glob(f"{root}/{pattern}")) for pattern in wanted}
    assert found == {pattern: [f"{root}/{n}" for n in names] for pattern, names in wanted.items()}


def test_errors(root):
    write(file := f"{root}/file")
    absent = f"{root}/absent"
    for action in (read, gfile.stat, gfile.remove, gfile.rmtree, gfile.listdir):
        with pytest.raises(errors.NotFoundError):
            action(absent)
    for action in (gfile.copy, gfile.rename):
        with pytest.raises(errors.NotFoundError):
            action(absent, f"{root}/target")
        with pytest.raises(errors.AlreadyExistsError):
            action(file, file)
    for action in (read, write, gfile.remove, lambda _: write(f"{file}/under")):
        with pytest.raises(errors.FailedPreconditionError):
            action(root)
    assert gfile.listdir(root) == ["file"] and read(file) == "x"


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_records_through_tf_data(root, compression):
    records = [random.Random(n).randbytes(n * 31) for n in range(600)]
    for part in range(3):
        with tf.io.TFRecordWriter(f"{root}/part-{part}", compression) as writer:
            for record in records[part::3]:
                writer.write(record)
    files = tf.data.Dataset.list_files(f"{root}/part-*", shuffle=False)
    dataset = tf.data.TFRecordDataset(files, compression, num_parallel_reads=3).prefetch(2)
    assert list(dataset.as_numpy_iterator()) == records
    # An iterator that is dropped half-way waits for its threads, with Python's lock held.
    assert next(iter(dataset.repeat())) == records[0]


def test_a_dataset_is_saved_and_cached(root):
    numbers = tf.data.Dataset.range(1000)
    numbers.save(f"{root}/saved")
    cached = tf.data.Dataset.load(f"{root}/saved").cache(f"{root}/cache")
    assert [list(cached.as_numpy_iterator()) for _ in range(2)] == [list(range(1000))] * 2
    assert gfile.exists(f"{root}/cache.index")


def test_checkpoints_and_a_saved_model(root):
    module = tf.Module()
    module.weight = tf.Variable(np.arange(500_000.0))
    module.total = tf.function(lambda: tf.reduce_sum(module.weight), input_signature=[])
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(module), f"{root}/ckpt", max_to_keep=1)
    manager.save()
    module.weight.assign(np.ones(500_000))
    manager.save()
    tf.saved_model.save(module, f"{root}/model")
    module.weight.assign(np.zeros(500_000))
    tf.train.Checkpoint(module).restore(tf.train.latest_checkpoint(f"{root}/ckpt"))
    assert module.total() == tf.saved_model.load(f"{root}/model").total() == 500_000
    assert sorted(gfile.listdir(f"{root}/ckpt")) == [
        *("checkpoint", "ckpt-2.data-00000-of-00001", "ckpt-2.index")
    ]


def test_summaries_show_once_flushed(root):
    writer = tf.summary.create_file_writer(root)
    for end in (30, 60):
        with writer.as_default():
            for step in range(end - 30, end):
                tf.summary.scalar("loss", 1 / (step + 1), step)
        writer.flush()
        files = sorted(gfile.glob(f"{root}/events*"))
        events = (each for file in files for each in tf.compat.v1.train.summary_iterator(file))
        assert [each.step for each in events if each.summary.value] == list(range(end))
    writer.close()
    assert steps(curves(root)["loss"]) == list(range(60))


@pytest.mark.full
def test_a_growing_file_is_not_sent_again_at_each_flush(s3, monkeypatch):
    def sent(key):
        sizes = ("x-amz-decoded-content-length", "content-length")
        puts = (r.headers for r in proxy.requests if r.method == "PUT" and key in r.path)
        return sum(int(next(filter(None, map(headers.get, sizes)))) for headers in puts)

    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        tfos.register_filesystems()
        writer = tf.summary.create_file_writer(f"{s3}/logs")
        with writer.as_default():
            for step in range(100):
                tf.summary.write("blob", b"x" * 10_000, step)
                writer.flush()
        writer.close()
        with gfile.GFile(f"{s3}/large", "wb") as file:
            file.write(bytes(9 << 20))
            for _ in range(50):
                file.write(bytes(1000))
                file.flush()
    monkeypatch.undo()
    assert 1_000_000 < sent("/logs/") < 1_020_000 and sent("/large") < 19 << 20
    assert len(storage.read_bytes(f"{s3}/large")) == (9 << 20) + 50_000
    assert steps(curves(f"{s3}/logs")["blob"]) == list(range(100))


@pytest.mark.full
def test_a_folders_rename_goes_on_after_an_outage(s3, monkeypatch):
    def copy(bucket, key, *others):
        if key.endswith("/b") and not failures:
            failures.append(key)
            raise ConnectionError("the store is down")
        return real(bucket, key, *others)

    failures, real = [], s3_store.copy
    for name in "abc":
        storage.write_bytes(f"{s3}/old/{name}", name.encode())
    monkeypatch.setattr(s3_store, "copy", copy)
    folders.rename(f"{s3}/old", f"{s3}/new")
    found = {f.uri.removeprefix(s3): storage.read_bytes(f.uri) for f in storage.list_files(s3)}
    assert failures and found == {"/new/a": b"a", "/new/b": b"b", "/new/c": b"c"}


@pytest.mark.full
def test_the_other_spellings(s3, hdfs):
    tfos.register_filesystems()
    write(f"{s3}/file")
    assert [read(scheme + s3.removeprefix("s3") + "/file") for scheme in ("s3a", "obs")] == [
        "x"
    ] * 2
    write(f"{hdfs}/file")
    for start in ("hdfs://", "hdfs://default"):
        folder = f"{start}/{hdfs.split('/', 3)[3]}"
        assert gfile.glob(f"{folder}/f*") == [f"{folder}/file"]


def test_an_object_stores_refusal_is_tensorflows_own_error(monkeypatch):
    with Proxy() as server:
        server.rule = lambda *_: error(403, "AccessDenied")
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        stores.use_only(monkeypatch, AWS_ENDPOINT_URL=server.url, **keys)
        tfos.register_filesystems()
        with pytest.raises(errors.PermissionDeniedError, match="s3://bucket"):
            read("s3://bucket/file")


@pytest.mark.timeout(120)
def test_a_silent_store_gives_errors_and_a_lost_helper_is_replaced(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        stores.use_only(monkeypatch, AWS_ENDPOINT_URL=f"http://{address}", **keys)
        monkeypatch.setenv("TFOS_STORAGE_TIMEOUT_S", "0.2")
        tfos.register_filesystems()
        for store in ("s3://bucket", f"hdfs://{address}"):
            kill_the_helper()
            for action in (gfile.exists, read, write, lambda uri: gfile.glob(f"{uri}/*")):
                with pytest.raises(errors.DeadlineExceededError, match=r"Gave up after 0\.2 s"):
                    action(f"{store}/file")


PROGRAM = """
import sys, tensorflow as tf, tfos_app as tfos
tfos.register_filesystems()
writer = tf.summary.create_file_writer(sys.argv[1])
with writer.as_default():
    tf.summary.scalar("loss", 1.0, 7)
file = tf.io.gfile.GFile(sys.argv[1] + "/open", "w")
file.write("left open")
"""


@pytest.mark.full
def test_what_is_still_open_at_the_end_is_stored(s3):
    run(sys.executable, "-c", PROGRAM, s3, env=os.environ | {"PYTHONPATH": PYTHONPATH})
    assert storage.read_bytes(f"{s3}/open") == b"left open" and steps(curves(s3)["loss"]) == [7]


@pytest.mark.full
def test_a_node_has_the_drivers_keys_and_keeps_its_summaries_when_it_fails(
    s3, tmp_path, monkeypatch
):
    def crash(ctx):
        assert "tensorflow" not in sys.modules
        for name in [name for name in os.environ if name.startswith("AWS_") and "KEY" in name]:
            del os.environ[name]
        import tensorflow

        with (writer := tensorflow.summary.create_file_writer(s3)).as_default():
            tensorflow.summary.scalar("loss", 1.0, 7)
        raise ValueError(writer)

    with pytest.raises(tfos.JobFailed, match="ValueError"):
        tfos.run(crash, cluster=tfos.Cluster(1, launcher=tfos.Local()), run_dir=tmp_path)
    assert steps(curves(s3)["loss"]) == [7]

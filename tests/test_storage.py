"""One contract for every store, then paths, retries and the faults of a real HDFS."""

import contextlib
import gzip
import io
import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfos_app import storage
from tfos_app.errors import SpecError, StorageError
from tfos_app.storage import local
from tfos_app.storage.hdfs import client_arguments

REPO = Path(__file__).resolve().parent.parent
ODD_NAMES = ["a b", "a#b", "a?b=c", "100%", "a%20b", "*", "[ab]", "训练 数据", "x" * 255]
LARGE = random.Random(0).randbytes(3_500_000)
LOCAL_AND_HDFS = ["local", pytest.param("hdfs", marks=pytest.mark.full)]
on_real_stores = pytest.mark.parametrize("root", LOCAL_AND_HDFS, indirect=True)


@pytest.fixture(params=[*LOCAL_AND_HDFS, "memory"])
def root(request, tmp_path):
    """A folder that does not exist yet. "memory" stands for any other fsspec store."""
    if request.param == "hdfs":
        return request.getfixturevalue("hdfs")
    return str(tmp_path / "root") if request.param == "local" else f"memory://{uuid.uuid4()}/root"


def names(uri):
    return [entry.name for entry in storage.list_dir(uri)]


def write_conf(folder, monkeypatch, settings):
    items = (f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings)
    (folder / "core-site.xml").write_text(f"<configuration>{''.join(items)}</configuration>")
    monkeypatch.setenv("HADOOP_CONF_DIR", str(folder))


class TestContract:
    @pytest.mark.parametrize("data", [b"", b"abc", LARGE], ids=["empty", "small", "large"])
    def test_a_write_makes_parents_and_replaces(self, root, data):
        uri = f"{root}/a/b/file"
        storage.write_bytes(uri, b"old")
        storage.write_bytes(uri, data)
        assert storage.read_bytes(uri) == data
        assert storage.list_dir(f"{root}/a/b") == [storage.Entry(uri, "file", len(data), False)]

    def test_names_are_literal(self, root):
        for name in ODD_NAMES:
            storage.write_bytes(storage.resolve(f"{root}/{name}/{name}"), name.encode())
        assert names(root) == sorted(ODD_NAMES)
        for entry in storage.list_files(root):
            assert storage.read_bytes(entry.uri) == entry.name.encode()
        storage.remove(f"{root}/*")
        storage.move(f"{root}/[ab]", f"{root}/?")
        assert set(names(root)) == set(ODD_NAMES) - {"*", "[ab]"} | {"?"}

    def test_missing(self, root, tmp_path):
        assert (storage.exists(root), storage.is_dir(root)) == (False, False)
        assert storage.list_dir(root) == storage.list_files(root) == []
        storage.remove(root)
        for call in (
            lambda: storage.read_bytes(root),
            lambda: storage.move(root, f"{root}-2"),
            lambda: storage.download(root, tmp_path / "copy"),
        ):
            with pytest.raises(FileNotFoundError, match=re.escape(root)):
                call()

    def test_listing_and_removing_a_tree(self, root):
        for name in ("b/y", "b/c/z", "a", ".hidden"):
            storage.write_bytes(f"{root}/{name}", b"12")
        storage.make_dirs(f"{root}/empty")
        storage.make_dirs(f"{root}/empty")
        listed = [(entry.name, entry.size, entry.is_dir) for entry in storage.list_dir(root)]
        assert listed == [(".hidden", 2, 0), ("a", 2, 0), ("b", 0, 1), ("empty", 0, 1)]
        files = [entry.uri.removeprefix(root) for entry in storage.list_files(root)]
        assert files == ["/.hidden", "/a", "/b/c/z", "/b/y"]
        assert storage.list_files(f"{root}/a") == [storage.Entry(f"{root}/a", "a", 2, False)]
        storage.remove(root)
        assert not storage.exists(root)

    def test_move(self, root):
        storage.write_bytes(f"{root}/a", b"a")
        storage.write_bytes(f"{root}/tree/b", b"b")
        storage.make_dirs(f"{root}/empty")
        for src, dst in [("a", "empty"), ("tree", "empty"), ("tree", "a"), ("tree", "tree/in")]:
            with pytest.raises(StorageError, match=r"exists|itself"):
                storage.move(f"{root}/{src}", f"{root}/{dst}")
        storage.move(f"{root}/a", f"{root}/a")
        storage.move(f"{root}/a", f"{root}/tree/b")
        storage.move(f"{root}/tree", f"{root}/new/tree")
        assert names(root) == ["empty", "new"]
        assert storage.read_bytes(f"{root}/new/tree/b") == b"a"
        with pytest.raises(SpecError, match="another store"):
            storage.move(f"{root}/new", "memory://elsewhere/new")

    def test_seeking(self, root):
        storage.write_bytes(root, LARGE)
        with storage.open_read(root) as stream:
            for offset in (3_000_000, 5, len(LARGE) - 3, len(LARGE) + 9, 0):
                assert stream.seek(offset) == offset
                assert stream.read(1_500_000) == LARGE[offset : offset + 1_500_000]
            stream.seek(-4, os.SEEK_END)
            assert stream.read() == LARGE[-4:]

    def test_streams_suit_parquet_gzip_and_zip(self, root):
        table = pa.table({"n": range(50_000)})
        with storage.open_write(f"{root}/p") as out:
            pq.write_table(table, out, row_group_size=10_000)
        with storage.open_write(f"{root}/g") as out, gzip.open(out, "wb") as packed:
            packed.write(b"gzip")
        with storage.open_write(f"{root}/z") as out, zipfile.ZipFile(out, "w") as archive:
            archive.writestr("member", LARGE)
        with storage.open_read(f"{root}/p") as stream:
            assert pq.read_table(stream) == table
        with storage.open_read(f"{root}/g") as stream, gzip.open(stream) as packed:
            assert packed.read() == b"gzip"
        with storage.open_read(f"{root}/z") as stream:
            assert zipfile.ZipFile(stream).read("member") == LARGE

    def test_a_wrapper_may_close_the_stream(self, root):
        with storage.open_write(root) as out, io.TextIOWrapper(out) as text:
            text.write("line")
        assert storage.read_bytes(root) == b"line"

    @pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
    def test_a_failed_write_keeps_the_old_content(self, root, error):
        storage.write_bytes(f"{root}/f", b"old")
        with pytest.raises(error), storage.open_write(f"{root}/f") as out:
            out.write(LARGE)
            assert [name for name in names(root) if not name.startswith(".")] == ["f"]
            assert storage.read_bytes(f"{root}/f") == b"old"
            raise error
        assert names(root) == ["f"]
        assert storage.read_bytes(f"{root}/f") == b"old"

    def test_create_new_keeps_what_exists(self, root):
        assert storage.create_new(f"{root}/a/f", b"first")
        assert not storage.create_new(f"{root}/a/f", b"second")
        assert not storage.create_new(f"{root}/a", b"a folder is there")
        assert storage.read_bytes(f"{root}/a/f") == b"first"
        assert (names(root), names(f"{root}/a")) == (["a"], ["f"])

    @on_real_stores
    def test_one_racer_wins_and_all_see_its_whole_file(self, root):
        start = threading.Barrier(8)

        def race(index):
            start.wait()
            won = storage.create_new(f"{root}/lock", bytes([index]) * 200_000)
            return won, storage.read_bytes(f"{root}/lock")

        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(race, range(8)))
        (winner,) = [index for index, (won, _) in enumerate(results) if won]
        assert {seen for _, seen in results} == {bytes([winner]) * 200_000}

    def test_upload_and_download(self, root, tmp_path):
        (tmp_path / "in/empty").mkdir(parents=True)
        (tmp_path / "in/a #?").write_bytes(LARGE)
        storage.upload(tmp_path / "in", root)
        storage.upload(tmp_path / "in/a #?", f"{root}/sub/one")
        storage.download(root, tmp_path / "out")
        storage.download(f"{root}/sub/one", tmp_path / "new/one")
        assert (tmp_path / "out/empty").is_dir()
        for name in ("out/a #?", "out/sub/one", "new/one"):
            assert (tmp_path / name).read_bytes() == LARGE

    @on_real_stores
    def test_a_file_is_no_folder_and_is_not_retried(self, root):
        storage.write_bytes(f"{root}/f", b"kept")
        for call in (
            lambda: storage.write_bytes(f"{root}/f/a/b", b""),
            lambda: storage.make_dirs(f"{root}/f"),
            lambda: storage.list_dir(f"{root}/f"),
            lambda: storage.write_bytes(root, b""),
            lambda: storage.read_bytes(root),
        ):
            with pytest.raises(StorageError, match=rf"^Cannot .*{re.escape(root)}.*folder"):
                storage.with_retries(call, "a test", 5)
        assert not storage.exists(f"{root}/f/a")
        with pytest.raises(FileNotFoundError):
            storage.read_bytes(f"{root}/f/a")
        storage.remove(f"{root}/f/a")
        assert storage.read_bytes(f"{root}/f") == b"kept"

    @on_real_stores
    def test_a_forked_child_can_write(self, root):
        storage.write_bytes(f"{root}/parent", b"p")
        assert in_fork(lambda: storage.write_bytes(f"{root}/child", b"c")) == 0
        assert storage.read_bytes(f"{root}/child") == b"c"


def in_fork(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


class TestLocal:
    def test_removing_a_link_keeps_its_target(self, tmp_path):
        storage.write_bytes(f"{tmp_path}/real/f", b"")
        (tmp_path / "link").symlink_to(tmp_path / "real")
        storage.remove(f"{tmp_path}/link")
        assert [entry.uri for entry in storage.list_files(str(tmp_path))] == [f"{tmp_path}/real/f"]

    def test_the_root_of_a_store_is_never_removed(self):
        with pytest.raises(SpecError, match="root"):
            storage.remove("memory://bucket/")

    def test_a_swallowed_write_error_publishes_nothing(self, tmp_path, full_disk):
        with pytest.raises(StorageError, match="No space left"):  # noqa: SIM117
            with storage.open_write(f"{tmp_path}/f") as out, contextlib.suppress(OSError):
                out.write(LARGE)
        assert names(str(tmp_path)) == []

    def test_one_failed_file_fails_the_upload(self, tmp_path):
        for index in range(20):
            storage.write_bytes(f"{tmp_path}/in/{index}", b"")
        (tmp_path / "out/7").mkdir(parents=True)
        with pytest.raises(StorageError, match="out/7"):
            storage.upload(tmp_path / "in", f"{tmp_path}/out")

    def test_import_loads_no_heavy_package(self):
        code = "import sys, tfos_app.storage, tfos_app.session; print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
        assert not {"pyspark", "tensorflow", "hdfs_native", "fsspec"} & set(loaded)


@pytest.fixture
def full_disk(monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            if self.tell():
                raise OSError(28, os.strerror(28))
            return super().write(data)

    monkeypatch.setattr(local, "_DurableFile", Full)


plain_names = st.text("ab.%#?*[] 数:", min_size=1, max_size=6).filter(
    lambda name: name.strip(". ") and not name.endswith(":")
)
name_lists = st.lists(plain_names, min_size=1, max_size=4)
messy_paths = st.lists(plain_names | st.sampled_from(["", ".", ".."]), max_size=6).map("/".join)
file_systems = st.sampled_from(["file:///", "hdfs://nn:8020", "hdfs://Service/", "memory://b"])


class TestResolve:
    @pytest.mark.parametrize(
        ("uri", "expected"),
        [
            ("/a//b/", "hdfs://nn:1/a/b"),
            (Path("/a"), "hdfs://nn:1/a"),
            ("a/../b", "hdfs://nn:1/user/me/b"),
            ("run-12:30", "hdfs://nn:1/user/me/run-12:30"),
            ("hdfs:///a", "hdfs://nn:1/a"),
            ("hdfs:/a", "hdfs://nn:1/a"),
            ("HDFS://Other:2", "hdfs://Other:2/"),
            ("file:///a%20b", "/a%20b"),
            ("file:/a", "/a"),
            ("file://localhost/a", "/a"),
        ],
    )
    def test_examples(self, uri, expected):
        assert storage.resolve(uri, "hdfs://nn:1", "hdfs://nn:1/user/me") == expected

    def test_the_default_is_local(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        assert (storage.resolve("a"), storage.resolve("/a")) == (f"{tmp_path}/a", "/a")

    @pytest.mark.parametrize(
        ("uri", "message"),
        [
            ("", "empty"),
            (None, "not a path"),
            ("hfds://nn/a", "Unknown storage scheme hfds://"),
            ("file://tmp/a", "file:///tmp/a"),
            ("hdfs:///a", "HADOOP_CONF_DIR"),
            (Path("hdfs://nn/a"), "as a str"),
        ],
    )
    def test_errors(self, uri, message, monkeypatch):
        monkeypatch.delenv("HADOOP_HOME", raising=False)
        with pytest.raises(SpecError, match=message):
            storage.resolve(uri)

    def test_an_unresolved_uri_is_refused(self):
        with pytest.raises(SpecError, match=r"storage\.resolve"):
            storage.exists("a/b")

    def test_the_namenode_comes_from_hadoop_settings(self, tmp_path, monkeypatch):
        write_conf(tmp_path, monkeypatch, [("nn", "host:1"), ("fs.defaultFS", " hdfs://${nn} ")])
        assert (storage.resolve("hdfs:///a"), storage.resolve("/a")) == ("hdfs://host:1/a", "/a")
        (tmp_path / "core-site.xml").write_text("<configuration>")
        with pytest.raises(SpecError, match=r"core-site\.xml"):
            storage.resolve("hdfs:///a")

    def test_a_bare_host_gets_the_default_port_unless_it_is_a_service(self, tmp_path, monkeypatch):
        write_conf(tmp_path, monkeypatch, [("dfs.ha.namenodes.prod", "a,b")])
        assert client_arguments("hdfs", "prod")[0] == "hdfs://prod"
        assert client_arguments("hdfs", "host")[0] == "hdfs://host:8020"
        with pytest.raises(SpecError, match="HOST:PORT"):
            client_arguments("hdfs", "host:port")

    @given(messy_paths, file_systems, file_systems)
    def test_it_is_normal_and_means_the_same_everywhere(self, path, first, second):
        resolved = storage.resolve(f"/{path}", first)
        assert storage.is_local(resolved) == (first == "file:///")
        assert storage.join(resolved) == resolved
        assert not {".", ".."} & set(resolved.split("/"))
        assert (
            storage.resolve(resolved, first if storage.is_local(resolved) else second) == resolved
        )

    @given(name_lists, file_systems)
    def test_names_survive(self, parts, default_fs):
        home = storage.resolve("/home", default_fs)
        resolved = storage.resolve("/".join(parts), default_fs, home)
        assert resolved == storage.join(home, *parts) == "/".join([home, *parts])
        assert storage.basename(resolved) == parts[-1]
        assert storage.parent(resolved) == storage.join(home, *parts[:-1])


class TestRetries:
    def test_it_retries_until_it_works(self):
        outcomes = [StorageError("down"), StorageError("down")]

        def operation():
            if outcomes:
                raise outcomes.pop()
            return 7

        assert storage.with_retries(operation, "a test", 30) == 7

    @pytest.mark.parametrize("error", [FileNotFoundError(), ValueError(), SpecError()])
    def test_other_errors_are_raised_at_once(self, error):
        calls = []

        def operation():
            calls.append(1)
            raise error

        with pytest.raises(type(error)):
            storage.with_retries(operation, "a test", 30)
        assert calls == [1]

    def test_a_full_disk_is_retried_then_named(self, tmp_path, full_disk):
        started = time.monotonic()
        with pytest.raises(StorageError, match=r"saving.*No space left.*Timeouts\(storage_s="):
            storage.with_retries(lambda: storage.write_bytes(f"{tmp_path}/f", LARGE), "saving", 1)
        assert 1 <= time.monotonic() - started < 10

    def test_a_hung_call_is_bounded_and_publishes_nothing_later(self, tmp_path):
        wake, ended = threading.Event(), threading.Event()

        def operation():
            with contextlib.ExitStack() as stack:
                stack.callback(ended.set)
                stack.enter_context(storage.open_write(f"{tmp_path}/f")).write(b"stale")
                wake.wait()

        with pytest.raises(StorageError, match=r"saving.*no answer.*Timeouts\(storage_s="):
            storage.with_retries(operation, "saving", 0.5)
        wake.set()
        assert ended.wait(10)
        assert names(str(tmp_path)) == []

    def test_a_slow_transfer_is_not_cut_off(self, tmp_path):
        def operation():
            with storage.open_write(f"{tmp_path}/f") as out:
                for _ in range(25):
                    out.write(b"x")
                    out.flush()
                    time.sleep(0.1)

        storage.with_retries(operation, "saving", 1)
        assert (tmp_path / "f").read_bytes() == b"x" * 25

    def test_a_namenode_that_is_down_fails_in_seconds(self):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            uri = f"hdfs://127.0.0.1:{closed.getsockname()[1]}/a"
            started = time.monotonic()
            with pytest.raises(StorageError, match=f"{uri}: Connection refused.*store is up"):
                storage.exists(uri)
        assert time.monotonic() - started < 10

    def test_a_process_can_exit_while_a_call_hangs(self):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            uri = f"hdfs://127.0.0.1:{silent.getsockname()[1]}/a"
            code = f"from tfos_app.storage import *; with_retries(lambda: exists('{uri}'), 'x', 1)"
            result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
        assert result.returncode == 1
        assert b"no answer" in result.stderr


def services(*arguments):
    subprocess.run([REPO / "build.sh", "services", *arguments], check=True)


@pytest.mark.full
class TestHdfsFaults:
    def test_permission_denied_is_short_and_not_retried(self, hdfs, monkeypatch):
        storage.make_dirs(hdfs)
        monkeypatch.setenv("HADOOP_USER_NAME", "guest")
        with pytest.raises(StorageError, match=r"^Cannot.*denied: user=guest.*grant") as caught:
            storage.with_retries(lambda: storage.write_bytes(f"{hdfs}/f", b""), "saving", 5)
        assert "org.apache" not in str(caught.value)

    def test_a_colon_in_a_name_is_not_retried(self, hdfs):
        with pytest.raises(StorageError, match=r"^Cannot.*no ':'"):
            storage.with_retries(lambda: storage.write_bytes(f"{hdfs}/a:b", b""), "saving", 5)

    def test_a_read_in_a_child_forked_after_a_read_is_refused(self, hdfs):
        def child():
            with pytest.raises(SpecError, match="spawn"):
                storage.read_bytes(hdfs)

        storage.write_bytes(hdfs, b"a")
        assert storage.read_bytes(hdfs) == b"a"
        assert in_fork(child) == 0

    def test_a_frozen_namenode_is_bounded(self, hdfs):
        storage.write_bytes(hdfs, b"old")
        pid = int((REPO / ".build/services/namenode.pid").read_text())
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(StorageError, match="no answer"):
                storage.with_retries(lambda: storage.write_bytes(hdfs, b"new"), "saving", 1)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert storage.read_bytes(hdfs) == b"old"

    @pytest.mark.parametrize("daemon", ["namenode", "datanode"])
    def test_a_restart_in_mid_write_loses_nothing(self, hdfs, daemon):
        storage.write_bytes(hdfs, b"old")
        try:
            with pytest.raises(StorageError, match=hdfs), storage.open_write(hdfs) as out:
                out.write(LARGE)
                services("stop", daemon)
                out.write(LARGE)
        finally:
            services("start", "hdfs")
        assert storage.read_bytes(hdfs) == b"old"
        storage.write_bytes(hdfs, b"new")
        assert storage.read_bytes(hdfs) == b"new"

    def test_a_read_without_datanodes_names_them(self, hdfs):
        storage.write_bytes(hdfs, LARGE)
        try:
            services("stop", "datanode")
            with pytest.raises(StorageError, match=r"tried 127\.0\.0\.1\)\. Check that the Data"):
                storage.read_bytes(hdfs)
        finally:
            services("start", "hdfs")
        assert storage.read_bytes(hdfs) == LARGE

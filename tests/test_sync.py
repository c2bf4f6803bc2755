"""`sync`, apart from the copies to and from each store that the storage contract has."""

import io
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
from typer.testing import CliRunner

import tfos_app as tfos
from tests.clocks import fake_clock  # noqa: F401
from tests.s3_proxy import Proxy, Reply
from tests.stores import use_only
from tfos_app import storage
from tfos_app.api import sync
from tfos_app.cli import app
from tfos_app.storage.failures import StorageRefused

WHEN = "<LastModified>2020-01-01T00:00:00Z</LastModified>"


@pytest.fixture(autouse=True)
def no_spark(monkeypatch):
    monkeypatch.setattr(sync.session, "active_session", lambda: None)


@pytest.fixture
def src(tmp_path):
    for name in ("a", "sub/b"):
        storage.write_bytes(f"{tmp_path}/src/{name}", b"12")
    return tmp_path / "src"


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_only_changes_are_copied_and_nothing_is_deleted(src, tmp_path):
    dst = tmp_path / "dst"
    assert tfos.sync(src, dst, dry_run=True).copied_bytes == 4 and not dst.exists()
    tfos.sync(src, dst)
    (dst / "own").write_bytes(b"kept")
    # An older file of the same size is still another file, and a touched one is not.
    (src / "a").write_bytes(b"34")
    os.utime(src / "a", (1e9, 1e9))
    os.utime(src / "sub/b", (2e9, 2e9))
    assert tfos.sync(src, dst) == sync.SyncResult((f"{dst}/a",), 2, 1)
    assert files(dst) == {"a": b"34", "sub/b": b"12", "own": b"kept"}


def test_two_versions_from_one_second_both_reach_the_copy_of_a_copy(tmp_path, clock):
    first, second, third = (tmp_path / name for name in "abc")
    for content in ("old", "new"):
        first.write_text(content)
        os.utime(first, (int(clock.wall()),) * 2)  # as on a store that keeps whole seconds
        tfos.sync(first, second)
        tfos.sync(second, third)
        assert third.read_text() == content


def test_files_go_in_parallel_and_one_may_vanish(src, tmp_path, monkeypatch):
    def meet(uri):
        both.wait(30)
        if uri.endswith("/a"):
            os.remove(uri)
        return storage.open_read(uri)

    both = threading.Barrier(2)
    monkeypatch.setattr("tfos_app.storage.files.open_read", meet)
    assert tfos.sync(src, tmp_path / "dst").copied == (f"{tmp_path}/dst/sub/b",)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("src", "src", "overlap"),
        ("src", "src/sub/in", "overlap"),
        ("src/sub", "src", "overlap"),
        ("src", "alias/in", "overlap"),
        ("missing", "new", "does not exist"),
        ("src/a", "clash", "Add the file's name"),
        ("src", "clash", "one is a file and the other a folder"),
        ("src", "linked", "link to a place outside"),
    ],
)
def test_refusals_come_before_any_write(src, tmp_path, source, target, message):
    storage.write_bytes(f"{tmp_path}/clash/sub", b"a file")
    for name in ("linked", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "linked/sub").symlink_to(tmp_path / "outside")
    (tmp_path / "alias").symlink_to(src)
    before = files(tmp_path)
    with pytest.raises(tfos.TfosError, match=message):
        tfos.sync(tmp_path / source, tmp_path / target)
    assert files(tmp_path) == before


@pytest.mark.parametrize("part", ["t/part-0-{}", "t/day=1/part-0-{}"])
def test_a_table_may_grow_but_its_versions_are_not_mixed(src, tmp_path, part):
    storage.write_bytes(f"{tmp_path}/dst/t/_temporary/0/part-0-of-an-append", b"1")
    for name in ("t/_SUCCESS", part.format("a"), part.format("b")):
        storage.write_bytes(f"{src}/{name}", b"1")
        assert len(tfos.sync(src, tmp_path / "dst").copied) >= 1
    (src / part.format("a")).rename(src / part.format("c"))
    before = files(tmp_path / "dst")
    with pytest.raises(tfos.SpecError, match="part-0-a is no part of the table"):
        tfos.sync(src, tmp_path / "dst")
    assert files(tmp_path / "dst") == before


def test_a_link_to_a_file_is_replaced_and_not_followed(src, tmp_path):
    (tmp_path / "dst").mkdir()
    (tmp_path / "outside").write_bytes(b"kept")
    (tmp_path / "dst/a").symlink_to(tmp_path / "outside")
    tfos.sync(src, tmp_path / "dst")
    assert ((tmp_path / "outside").read_bytes(), files(tmp_path / "dst")) == (b"kept", files(src))


@pytest.fixture(scope="module")
def server():
    with Proxy() as server:
        yield server


def listing_of(keys):
    """Amazon takes such keys. SeaweedFS does not, so this stands in for the listing."""

    def rule(request, _):
        if request.method == "HEAD":
            return Reply(404)
        prefix, items = request.query["prefix"], set()
        for key in filter(lambda key: key.startswith(prefix), keys):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in request.query:
                items.add(f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>")
            else:
                items.add(f"<Contents><Key>{key}</Key><Size>1</Size>{WHEN}</Contents>")
        return Reply(200, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode())

    return rule


@pytest.mark.parametrize("key", ["../x", "a/../../x", "..", "./x", "/etc/x", "a//x", "ok/x"])
def test_a_key_that_no_path_can_name_is_refused(server, tmp_path, monkeypatch, key):
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    use_only(monkeypatch, AWS_ENDPOINT_URL=server.url, **keys)
    server.rule = listing_of(["src/ok", f"src/{key}"])
    with pytest.raises(tfos.TfosError, match=r"no path can name|both a file and a folder"):
        tfos.sync("s3://bucket/src", tmp_path / "a/dst")
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_stops_the_copies_and_leaves_no_part_of_one(src, tmp_path, monkeypatch, request):
    class Endless(io.BytesIO):
        def read(self, size):
            if not interrupted:
                interrupted.append(True)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
            return bytes(size)

    interrupted = []
    # A test run that was started in the background inherits an ignored SIGINT.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr("tfos_app.storage.files.open_read", lambda _: Endless())
    with pytest.raises(KeyboardInterrupt):
        tfos.sync(src / "a", tmp_path / "dst/a")
    assert files(tmp_path / "dst") == {}


def test_a_log_gets_lines_of_progress(src, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sync, "_LINE_EVERY_S", 0)
    tfos.sync(src, tmp_path / "quiet", verbose=False)
    assert capsys.readouterr().err == ""
    tfos.sync(src, tmp_path / "dst")
    assert capsys.readouterr().err.splitlines()[-1] == "4 of 4 bytes done"


def test_the_command(src, tmp_path):
    arguments = ["sync", str(src), str(tmp_path / "dst")]
    assert CliRunner().invoke(app, arguments).stdout == "Copied 2 files (4 bytes); skipped 0.\n"
    assert files(tmp_path / "dst") == files(src)
    command = [sys.executable, "-m", "tfos_app", *arguments, "--threads", "0"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (refused.returncode, refused.stderr[:18]) == (1, "SpecError: threads")


def test_a_link_to_another_folder_of_the_destination_is_not_written_through(src, tmp_path):
    storage.write_bytes(f"{tmp_path}/dst/other/b", b"mine")
    (tmp_path / "dst/sub").symlink_to("other")
    with pytest.raises(tfos.StorageError, match="link to another folder"):
        tfos.sync(src, tmp_path / "dst")
    assert (tmp_path / "dst/other/b").read_bytes() == b"mine"


def test_a_pipe_is_refused_by_name(src, tmp_path):
    os.mkfifo(src / "pipe")
    with pytest.raises(tfos.StorageError, match="pipe: it is a pipe"):
        tfos.sync(src, tmp_path / "dst")


@pytest.mark.parametrize("marker", ["_SUCCESS", "saved_model.pb"])
def test_a_marker_is_not_copied_before_its_data(src, tmp_path, monkeypatch, marker):
    def refuse_data(uri):
        if uri.endswith("/b"):
            raise StorageRefused("no")
        return storage.open_read(uri)

    (src / marker).touch()
    monkeypatch.setattr("tfos_app.storage.files.open_read", refuse_data)
    with pytest.raises(StorageRefused):
        tfos.sync(src, tmp_path / "dst")
    assert not (tmp_path / "dst" / marker).exists()

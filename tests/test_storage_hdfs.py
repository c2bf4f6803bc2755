"""The faults of a real HDFS."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.stores import LARGE, REPO, in_fork, services
from tfos_app import storage
from tfos_app.errors import SpecError, StorageError

pytestmark = pytest.mark.full


def test_permission_denied_is_short_and_not_retried(hdfs, monkeypatch):
    storage.make_dirs(hdfs)
    monkeypatch.setenv("HADOOP_USER_NAME", "guest")
    with pytest.raises(StorageError, match=r"^Cannot.*denied: user=guest.*grant") as caught:
        storage.with_retries(lambda: storage.write_bytes(f"{hdfs}/f", b""), "saving", 5)
    assert "org.apache" not in str(caught.value)


def test_a_colon_in_a_name_is_not_retried(hdfs):
    with pytest.raises(StorageError, match=r"^Cannot.*no ':'"):
        storage.with_retries(lambda: storage.write_bytes(f"{hdfs}/a:b", b""), "saving", 5)


def test_a_read_in_a_child_forked_after_a_read_is_refused(hdfs):
    def child():
        with pytest.raises(SpecError, match="spawn"):
            storage.read_bytes(hdfs)

    storage.write_bytes(hdfs, b"a")
    assert storage.read_bytes(hdfs) == b"a"
    assert in_fork(child) == 0


@pytest.mark.parametrize("driver", ["hdfs-native", "pydoop"])
@pytest.mark.outage
def test_a_frozen_namenode_is_bounded(hdfs, driver, monkeypatch):
    monkeypatch.setenv("TFOS_HDFS_DRIVER", driver)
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
@pytest.mark.outage
def test_a_restart_in_mid_write_loses_nothing(hdfs, daemon):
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


@pytest.mark.outage
def test_a_read_without_datanodes_names_them(hdfs):
    storage.write_bytes(hdfs, LARGE)
    try:
        services("stop", "datanode")
        with pytest.raises(StorageError, match=r"tried 127\.0\.0\.1\)\. Check that the Data"):
            storage.read_bytes(hdfs)
    finally:
        services("start", "hdfs")
    assert storage.read_bytes(hdfs) == LARGE


GUEST = """
import os, signal, sys, time
from tfos_app import storage
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
try:
    storage.with_retries(lambda: storage.write_bytes(sys.argv[1], b""), "saving", 100)
except OSError as error:
    print(error)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


def test_pydoop_gives_javas_reason_briefly_and_leaves_signals_to_python(hdfs):
    storage.make_dirs(hdfs)
    env = os.environ | {"HADOOP_USER_NAME": "guest", "TFOS_HDFS_DRIVER": "pydoop"}
    command = [sys.executable, "-c", GUEST, f"{hdfs}/f"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert re.fullmatch(r"Cannot write .*denied: user=guest.*grant access\.\n", done.stdout)
    assert done.returncode == 7 and "\tat " not in done.stderr

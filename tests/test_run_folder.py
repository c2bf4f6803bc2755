"""The run folder's lock, checkpoints and format."""

import contextlib
import io
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfos_app as tfos
from tests.clocks import fake_clock  # noqa: F401
from tfos_app import SpecError, StorageError, storage
from tfos_app.runs.checkpoints import Checkpoints, name_of, read_archive, write_archive
from tfos_app.runs.folder import RunFolder
from tfos_app.runs.lease import Lease, check_held
from tfos_app.storage import deadlines


@pytest.fixture
def folder(tmp_path):
    made = RunFolder(str(tmp_path / "run"), storage_timeout_s=60)
    made.open()
    return made


@pytest.fixture
def checkpoints(folder, tmp_path):
    made = Checkpoints(folder, tmp_path)
    for step in (1, 2, 3):
        made.commit(name_of(step), {"weights": [np.full(100, step)]}, still_ours=lambda: None)
    return made


def test_a_later_format_is_refused(folder):
    Path(folder.uri, "run.json").write_text('{"format": 3}')
    with pytest.raises(SpecError, match=r"format 3.*Upgrade"):
        folder.open()


def test_a_manifest_without_an_id_is_not_ours(folder):
    Path(folder.uri, "run.json").write_text('{"format": 1}')
    with pytest.raises(SpecError, match="is damaged, or belongs to another program"):
        folder.open()


def renew_while_others_sleep(monkeypatch, holders):
    monkeypatch.setattr(deadlines.clock, "sleep", lambda _: [each._write() for each in holders])


def test_a_live_lease_refuses_others_and_a_released_one_does_not(folder, monkeypatch):
    with Lease(folder, 600) as holder:
        renew_while_others_sleep(monkeypatch, [holder])
        with pytest.raises(SpecError, match=f"live run.*{socket.gethostname()}"):
            Lease(folder, 600).__enter__()
    with Lease(folder, 600) as lease:
        check_held(folder, lease.uri)


def test_one_of_many_contenders_gets_the_lease(folder, monkeypatch):
    def contend(_):
        with contextlib.suppress(SpecError):
            winners.append(Lease(folder, 600).__enter__())

    renew_while_others_sleep(monkeypatch, winners := [])
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(contend, range(6)))
    (winner,) = winners
    winner.__exit__(None, None, None)


def test_the_lease_of_a_dead_process_on_this_host_is_free_at_once(folder):
    code = (
        "import os, sys; from tfos_app.runs import folder, lease;"
        "lease.Lease(folder.RunFolder(sys.argv[1], 5), 10_000).__enter__(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, folder.uri], check=True)
    with Lease(folder, 5) as lease:
        assert lease.uri.endswith("000002.json")


def test_a_silent_lease_expires_and_its_holder_is_fenced_off(folder, clock):
    stale = storage.join(folder.leases, "000001.json")
    # Its clock is ahead of ours, so only watching the file can tell.
    record = {"host": "far", "pid": 1, "pid_space": "other", "renewed_at": time.time() + 9999}
    folder.write_json(stale, record | {"term_s": 60, "released": False})
    with Lease(folder, 5), pytest.raises(SpecError, match="another run has taken over"):
        check_held(folder, stale)
    assert clock.elapsed >= 60


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "marker"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(checkpoints, damage):
    state = Path(checkpoints.uri(name_of(3), "state.npz"))
    data = bytearray(state.read_bytes())
    data[len(data) // 2] ^= 1
    {
        "flip": lambda: state.write_bytes(data),
        "cut": lambda: state.write_bytes(data[:100]),
        "delete": state.unlink,
        "marker": lambda: state.with_name("COMMITTED").write_text("{"),
    }[damage]()
    warnings = []
    name, saved = checkpoints.newest(warnings.append)
    assert (name, saved["weights"][0][0]) == (name_of(2), 2)
    assert len(warnings) == 1 and name_of(3) in warnings[0]
    checkpoints.prune(keep=1)
    assert checkpoints.committed() == [name_of(2)]


def test_with_every_checkpoint_damaged_nothing_is_touched(checkpoints):
    for name in checkpoints.committed():
        Path(checkpoints.uri(name, "state.npz")).write_bytes(b"")
    with pytest.raises(SpecError, match=r"every checkpoint .* is damaged"):
        checkpoints.newest(print)
    assert len(checkpoints.committed()) == 3


@pytest.mark.parametrize("step", ["upload", "write_bytes"])
def test_a_failed_upload_loses_nothing_and_does_not_count(checkpoints, clock, monkeypatch, step):
    def fail(*_):
        raise StorageError("No space left on device")

    monkeypatch.setattr(storage, step, fail)
    with pytest.raises(StorageError, match=r"No space left.*storage_s"):
        checkpoints.commit(name_of(4), {}, still_ours=lambda: None)
    checkpoints.prune(keep=1)
    assert checkpoints.committed() == [name_of(3)]
    assert checkpoints.newest(print)[1]["weights"][0][0] == 3


def test_a_step_that_is_stored_again_is_whole_at_every_moment(checkpoints):
    def newest():
        name, state = checkpoints.newest(pytest.fail)
        seen.append((name, state["weights"][0][0]))

    seen = []
    for value in (30, 300):
        checkpoints.commit(name_of(3), {"weights": [np.full(9, value)]}, still_ours=newest)
    newest()
    assert seen == [(name_of(3), value) for value in (3, 3, 30, 30, 300)]
    assert len(storage.list_dir(checkpoints.uri(name_of(3)))) == 2


def test_an_earlier_format_stays_until_the_lock_is_held(folder):
    Path(folder.manifest).write_text(text := '{"format": 1, "id": "a"}')
    cluster = tfos.Cluster(1, launcher=tfos.Local())
    with Lease(folder, 30), pytest.raises(SpecError, match="in use"):
        tfos.run(id, cluster=cluster, run_dir=folder.uri)
    assert Path(folder.manifest).read_text() == text


trees = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\\0数😀'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner, max_size=3),
)


@settings(max_examples=20)
@given(trees, st.sampled_from(["float16", "float64", "int64", "bool"]))
def test_an_archive_keeps_its_tree(tree, dtype):
    write_archive(
        {"tree": tree, "arrays": [np.ones((2, 0, 3), dtype), np.ones((), dtype)]},
        stream := io.BytesIO(),
    )
    read = read_archive(stream)
    assert json.dumps(read["tree"]) == json.dumps(tree)
    assert [(a.shape, a.dtype) for a in read["arrays"]] == [((2, 0, 3), dtype), ((), dtype)]

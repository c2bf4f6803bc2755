import os

import pyarrow as pa
import pytest

from tests.test_formats_files import rows
from tfos_app import storage
from tfos_app.errors import SpecError, StorageError
from tfos_app.formats.output import StagedOutput, check_output


def write(uri, *values, overwrite=False):
    with StagedOutput(uri, overwrite=overwrite) as output:
        output.commit([output.write_part([pa.record_batch({"n": [n]})]) for n in values])


def values(uri):
    return [row["n"][0] for row in rows(uri)]


def fail_moves(monkeypatch, numbers):
    move, calls = storage.move, []

    def flaky(source, target):
        calls.append(source)
        if len(calls) in numbers:
            raise StorageError("the store is down")
        move(source, target)

    monkeypatch.setattr(storage, "move", flaky)


@pytest.fixture
def uri(tmp_path):
    write(str(tmp_path / "out"), 1, 2)
    return str(tmp_path / "out")


def test_output_is_replaced_only_when_asked(uri):
    with pytest.raises(SpecError, match="overwrite=True"):
        write(uri, 3)
    write(uri, 3, overwrite=True)
    assert values(uri) == [3]
    assert sorted(name[:10] for name in os.listdir(uri)) == ["_SUCCESS", "part-00000"]


@pytest.mark.parametrize("name", ["notes.txt", "part-00000.parquet", "train/part-00000"])
def test_overwrite_refuses_other_files(uri, name):
    storage.write_bytes(storage.join(uri, name), b"keep")
    with pytest.raises(SpecError, match=name.split("/")[0]):
        check_output(uri, overwrite=True)
    with pytest.raises(SpecError, match="is a file"):
        check_output(storage.join(uri, name), overwrite=True)


def test_only_the_attempts_that_spark_reports_are_kept(uri):
    with StagedOutput(uri, overwrite=True) as output:
        attempts = [output.write_part([pa.record_batch({"n": [7]})]) for _ in range(2)]
        output.commit(attempts[1:])
    assert values(uri) == [7]


@pytest.mark.parametrize("move", range(1, 7))
def test_a_failure_at_any_step_of_the_commit_restores_the_old_files(uri, monkeypatch, move):
    before = storage.list_files(uri)
    fail_moves(monkeypatch, {move})
    with pytest.raises(StorageError):
        write(uri, 3, 4, overwrite=True)
    assert storage.list_files(uri) == before


def test_a_commit_that_cannot_be_undone_keeps_the_old_files_and_stops_readers(uri, monkeypatch):
    old = {entry.name for entry in storage.list_files(uri)}
    fail_moves(monkeypatch, {5, 6})
    with pytest.raises(StorageError):
        write(uri, 3, 4, overwrite=True)
    assert old <= {entry.name for entry in storage.list_files(uri)}
    with pytest.raises(SpecError, match="interrupted"):
        values(uri)
    write(uri, 5, overwrite=True)
    assert (values(uri), len(os.listdir(uri))) == ([5], 2)


def test_files_on_a_disk_that_the_driver_cannot_see(uri):
    with pytest.raises(SpecError, match="cannot see"), StagedOutput(uri, overwrite=True) as output:
        output.commit(["written-elsewhere"])
    assert values(uri) == [1, 2]

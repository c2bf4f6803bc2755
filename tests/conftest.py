import gc
import os
import signal
import subprocess
import sys
import tempfile
import uuid
import zlib
from pathlib import Path

import pytest
from hypothesis import settings

from tests import jvm
from tests.commands import NODE_HOOK, ROOT, slurm_jobs
from tests.in_process import in_process  # noqa: F401
from tests.node_server import NO_SAVED_MODEL
from tests.processes import wait_until
from tfos_app.cluster.node.process import FOR_A_STEADY_HEAP

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PYTHONPATH"] = ":".join(filter(None, [os.environ.get("PYTHONPATH"), NODE_HOOK]))
NODE_SERVER = Path(tempfile.gettempdir(), f"tfos-nodes-{uuid.uuid4().hex[:12]}")
os.environ["TFOS_TEST_NODE_SERVER"] = str(NODE_SERVER)
os.environ.setdefault("JAVA_TOOL_OPTIONS", jvm.options())
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Only the tests that ask for HDFS may see it, or it would be every session's default.
HADOOP_CONF_DIR = os.environ.pop("HADOOP_CONF_DIR", None)
OWN_SLURM = ".build/services/slurm/slurm.conf"
# A shell's background jobs ignore Ctrl-C, and pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Until the tests are collected: they import TensorFlow, whose objects all last.
gc.disable()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-forks", action="store_true", help="start every node as users get it")
    parser.addoption("--commit-number", type=int, help="keep only that commit's `extra` tests")


def is_due(test_id, commit_number):
    """Each `extra` test has its turn at one of any four commits in a row."""
    return (zlib.crc32(test_id.encode()) + commit_number) % 4 == 0


def pytest_collection_modifyitems(config, items):
    if (number := config.getoption("--commit-number")) is not None:
        extra = [item for item in items if item.get_closest_marker("extra")]
        left_out = [item for item in extra if not is_due(item.nodeid, number)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def required(name, value, fix):
    if not value:
        pytest.fail(f"{name} is not set: {fix}")
    return value


@pytest.fixture
def spark():
    """One local[2] session, shared until a test needs another master."""
    from tests.sessions import session

    return session("local[2]")


@pytest.fixture(scope="session")
def node_server():
    """Its address, which nodes do not know. See `node_server.py`."""
    address = NODE_SERVER.with_suffix(".server")
    command = [sys.executable, "-u", "-m", "tests.node_server", address]
    env = os.environ | FOR_A_STEADY_HEAP | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    # In a session of its own, as a node is, so that Ctrl-C reaches only the driver.
    with subprocess.Popen(
        command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    ) as server:
        try:
            wait_until(address.exists, "the node server", 30)
            yield address
        finally:
            address.unlink(missing_ok=True)
            server.kill()


@pytest.fixture(scope="module")
def forked_nodes(request):
    """The module's nodes start with TensorFlow imported."""
    if not request.config.getoption("--no-forks"):
        NODE_SERVER.symlink_to(request.getfixturevalue("node_server"))
    if request.node.get_closest_marker("no_saved_model"):
        NODE_SERVER.with_suffix(NO_SAVED_MODEL).touch()
    yield
    NODE_SERVER.unlink(missing_ok=True)
    NODE_SERVER.with_suffix(NO_SAVED_MODEL).unlink(missing_ok=True)


@pytest.fixture
def steady_path():
    """A folder for short deadlines, which a busy disk or a full garbage collection can use up."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        gc.disable()
        yield Path(folder)
        gc.enable()


@pytest.fixture(scope="session")
def shared_data():
    fix = "point it at the folder that holds mnist/, tfrecord/ and idx/"
    return Path(required("TFOS_TEST_DATA", os.environ.get("TFOS_TEST_DATA"), fix))


@pytest.fixture
def hdfs(monkeypatch):
    """A fresh folder on the real HDFS, as a full URI."""
    fix = 'run eval "$(./build.sh services start hdfs)"'
    monkeypatch.setenv("HADOOP_CONF_DIR", required("HADOOP_CONF_DIR", HADOOP_CONF_DIR, fix))
    return f"{required('TFOS_HDFS', os.environ.get('TFOS_HDFS'), fix)}/tests/{uuid.uuid4().hex}"


@pytest.fixture
def s3():
    """A fresh folder on the real S3 server, as a full URI. It is also there as obs://."""
    fix = 'run eval "$(./build.sh services start s3)"'
    return f"{required('TFOS_S3', os.environ.get('TFOS_S3'), fix)}/tests/{uuid.uuid4().hex}"


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """The real Slurm, whose queue the test must leave empty."""
    fix = 'run eval "$(./build.sh services start slurm)"'
    if not required("SLURM_CONF", os.environ.get("SLURM_CONF"), fix).endswith(OWN_SLURM):
        pytest.fail(f"these tests cancel jobs, so SLURM_CONF must be the test service's: {fix}")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield
    try:
        wait_until(lambda: not slurm_jobs(), "an empty queue", 30)
    finally:
        for job in slurm_jobs():
            subprocess.run(["scancel", job], check=True)


@pytest.fixture
def ssh():
    """The command that reaches the real sshd, as 127.0.0.1, 127.0.0.2 and 127.0.0.3."""
    fix = 'run eval "$(./build.sh services start ssh)"'
    return ["ssh", "-F", required("TFOS_SSH_CONFIG", os.environ.get("TFOS_SSH_CONFIG"), fix)]


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 4 MB. Mounting it takes root."""
    (mount := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", mount], check=True)
    yield mount
    subprocess.run(["umount", "--lazy", mount], check=True)

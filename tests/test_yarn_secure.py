"""A real KDC, an HDFS name service with two NameNodes, and YARN, all demanding Kerberos."""

import sys
import uuid

import pytest

from tests.commands import ROOT
from tests.yarn import SUBMIT, await_text, in_containers, services, started

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
STATE = ROOT / ".build/services/secure"
SUBMIT = (*SUBMIT, "-r", "tests/fixtures/requirements.txt", "--conf", "spark.executor.instances=1")


@pytest.fixture(scope="module")
def secure():
    with started("secure") as cluster:
        cluster.env["PATH"] += f":{STATE}/krb5/bin"
        yield cluster


def with_storage(secure, code, **options):
    return secure.run(sys.executable, "-c", f"from tfos_app import storage\n{code}", **options)


def test_a_ticket_or_a_keytab_opens_hdfs_and_nothing_else_does(secure, tmp_path):
    uri = f"hdfs://secure/user/tester/{uuid.uuid4().hex}"
    with_storage(secure, f"storage.write_bytes({uri!r}, b'mine')")
    read, no_ticket = f"print(storage.read_bytes({uri!r}))", {"KRB5CCNAME": str(tmp_path / "none")}
    assert "kinit" in with_storage(secure, read, status=1, **no_ticket).stderr
    done = secure.run(*SUBMIT, "tests/yarn_job.py", "wait", status=1, **no_ticket)
    assert "no ticket. Run kinit" in done.stderr
    keytab = {"KRB5_CLIENT_KTNAME": str(STATE / "tester.keytab")}
    assert "mine" in with_storage(secure, read, **no_ticket, **keytab).stdout


@pytest.mark.extra
def test_containers_train_on_tokens_through_a_failover(secure, tmp_path):
    log, run_dir = tmp_path / "log", uuid.uuid4().hex
    (tmp_path / "0").touch()
    with secure.running(log, *SUBMIT, "tests/yarn_job.py", "train", run_dir, tmp_path) as process:
        await_text(process, log, "Beginning epoch 1")
        (node,) = in_containers("-m tfos_app.node")
        assert "HADOOP_TOKEN_FILE_LOCATION" in node.environ()
        assert not any(name.startswith("KRB5") for name in node.environ())
        services("stop", "secure-nn2")
        java = ("java", secure.env["SPARK_SUBMIT_OPTS"], "-cp", "conf:jars/*")
        promote = (
            "org.apache.hadoop.hdfs.tools.DFSHAAdmin",
            "-transitionToActive",
            "--forceactive",
        )
        secure.run(*java, *promote, "nn1", cwd=STATE, KRB5CCNAME=f"FILE:{STATE}/admin.cache")
        for epoch in "12":
            (tmp_path / epoch).touch()
        assert process.wait(600) == 0
    assert f"3 epochs, 12 updates in hdfs://secure/user/tester/{run_dir}" in log.read_text()

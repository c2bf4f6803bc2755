"""A whole TensorFlowOnSpark program, under `tfos submit --compat` and on the original."""

import json
import os
import sys
from pathlib import Path

import pytest

from benchmarks import peers
from tests.commands import PYTHONPATH, ROOT, run

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("forked_nodes")]
PROGRAMS = ROOT / "tests" / "compat_programs"
CONF = {
    "spark.master": "local-cluster[2,1,1024]",
    "spark.ui.enabled": "false",
    "spark.executor.memory": "512m",
}


def results_of(folder, submit, *program, conf=None):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PYTHONPATH": PYTHONPATH, "PATH": path}
    settings = CONF | (conf or {})
    options = [word for item in settings.items() for word in ("--conf", "=".join(item))]
    run(*submit, *options, *program, PROGRAMS / "regression.py", folder, env=env, cwd=folder)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def under_compat(tmp_path_factory):
    return results_of(tmp_path_factory.mktemp("compat"), ("tfos", "submit", "--compat"))


def test_a_program_runs_unchanged(under_compat):
    assert under_compat["engine"] == "compat"
    assert under_compat["fed"][0]["weights"] == [2, -3, 0.5]


@pytest.mark.extra
@pytest.mark.timeout(900)
def test_it_gives_the_same_results_on_the_original(under_compat, tmp_path):
    conf = {"spark.python.daemon.module": "benchmarks.loopback"}
    conf |= {"spark.jars": str(peers.fetch_hadoop_jar())}
    theirs = results_of(tmp_path, ["spark-submit"], PROGRAMS / "on_loopback.py", conf=conf)
    assert theirs == under_compat | {"engine": "tensorflowonspark"}

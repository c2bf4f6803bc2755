"""The DAG in real Airflow, on real local Spark."""

import json
import re
import signal

import pytest

import tfos_app as tfos
from tests import processes
from tests.airflow_site import Site
from tests.commands import ROOT
from tfos_app.mnist.data import SAMPLE_DIR

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("forked_nodes")]

STEPS_PER_EPOCH = 30


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("airflow"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The runs share it. Neither a shell nor Jinja may read its name."""
    return tmp_path_factory.mktemp("pipeline") / "it's $HOME; {{ 6 * 7 }}"


def dag_run(site, root, **params):
    variables = {
        "mnist_input": SAMPLE_DIR,
        "mnist_root": root,
        "mnist_spark_conf": ROOT / "conf/local.conf",
    }
    command = ("dags", "test", "mnist", "--conf", json.dumps(params))
    return site.running(*command, connection={"host": "local[2]"}, variables=variables)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_killed_training_task_resumes_and_its_model_is_published(site, root):
    earlier = set(root.glob("runs/*"))
    with dag_run(site, root, epochs=30, min_accuracy=0.85) as airflow:
        processes.wait_until(
            lambda: "Epoch 5/30" in site.output or airflow.poll() is not None, "training", 300
        )
        assert airflow.poll() is None, site.output[-5000:]
        (run,) = set(root.glob("runs/*")) - earlier
        processes.wait_until(lambda: list(run.glob("model/checkpoints/*/COMMITTED")), "a commit")
        processes.send(processes.descendants("mnist_spark.py", airflow.pid), signal.SIGKILL)
        assert airflow.wait(300) == 0, site.output[-5000:]
    assert site.tasks_of_last_run() == {
        "prepare": ("success", 1),
        "train": ("success", 2),
        "evaluate": ("success", 1),
        "publish": ("success", 1),
    }
    _, retry = re.split(r"Spark-Submit cmd.*--mode train", site.output)[1:]
    assert "Epoch 30/30" in retry and "Epoch 1/30" not in retry
    assert re.fullmatch(r"[\w-]+", run.name)
    assert (root / "published/model.keras").read_bytes() == (run / "model/model.keras").read_bytes()
    assert tfos.load_model(root / "published").optimizer.iterations >= 30 * STEPS_PER_EPOCH


@pytest.mark.extra
def test_a_model_below_the_threshold_is_not_published(site, root):
    published, earlier = files_in(root / "published"), set(root.glob("runs/*"))
    with dag_run(site, root, epochs=1, workers=1, ps=0, min_accuracy=0.99) as airflow:
        assert airflow.wait(300) != 0
    assert site.tasks_of_last_run() == {
        "prepare": ("success", 1),
        "train": ("success", 1),
        "evaluate": ("failed", 2),
        "publish": ("upstream_failed", 0),
    }, site.output[-5000:]
    assert "is below --min_accuracy 0.99" in site.output
    (run,) = set(root.glob("runs/*")) - earlier
    assert (run / "model/model.keras").exists()
    assert files_in(root / "published") == published

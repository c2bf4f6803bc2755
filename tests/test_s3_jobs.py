"""Whole jobs with their data and run folder on the S3 server, for which Spark has no connector."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import tfos_app as tfos
from tests import models, processes
from tests.commands import ROOT
from tests.faults import job
from tests.s3_proxy import Proxy
from tests.stores import names
from tfos_app import storage
from tfos_app.mnist.data import SAMPLE_DIR
from tfos_app.runs.checkpoints import Checkpoints
from tfos_app.runs.folder import RunFolder

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("forked_nodes")]

SCORE_WITHOUT_SPARK = """
import sys
sys.modules["pyspark"] = None
import tfos_app as tfos
assert tfos.load_model(sys.argv[1]).output_shape == (None, 10)
print(tfos.evaluate(sys.argv[1], sys.argv[2], x="image", y="label")["accuracy"])
"""


def keys():
    return [os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]]


def contents(uri):
    return b"".join(storage.read_bytes(file.uri) for file in storage.list_files(uri))


def succeed(*command, env=None):
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert not [key for key in keys() if key in done.stdout + done.stderr]
    return done.stdout


def test_the_main_job_with_keys_only_in_sparks_settings(s3, tmp_path):
    options = {"endpoint": os.environ["AWS_ENDPOINT_URL"]}
    options["access.key"], options["secret.key"] = keys()
    lines = [f"spark.hadoop.fs.{fs}.{k} {v}\n" for fs in ("s3a", "obs") for k, v in options.items()]
    (conf := tmp_path / "conf").write_text((ROOT / "conf/local.conf").read_text() + "".join(lines))
    env = {name: text for name, text in os.environ.items() if name[:4] not in ("AWS_", "OBS_")}
    env["AWS_EC2_METADATA_DISABLED"] = "true"
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    data, run = f"s3a{s3[2:]}/tfr", f"obs{s3[2:]}/run"

    def submit(*arguments):
        return succeed("spark-submit", "--properties-file", conf, *arguments, env=env)

    submit("data_prep/mnist_data_setup.py", "--input", SAMPLE_DIR, "--output", data)
    printed = submit("jobs/mnist_spark.py", "--images", f"{data}/train", "--model", run)
    assert f"Model: {run}/model.keras" in printed
    assert b"Epoch 5/5" in contents(f"{run}/logs")
    assert not [key for key in keys() if key.encode() in contents(run)]
    scored = succeed(sys.executable, "-c", SCORE_WITHOUT_SPARK, f"{s3}/run", f"{s3}/tfr/test")
    assert float(scored.split()[-1]) > 0.85


def train(data, run_dir, gate):
    def build():
        print("A careless line:", *keys())
        return models.with_dropout()

    class Pause(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if 0 < batch < job.STEPS - 1:
                gate.pass_through("epoch", int(self.model.optimizer.iterations))

    return tfos.fit(
        build,
        data,
        x="features",
        y="label",
        epochs=3,
        batch_size=16,
        callbacks=[Pause()],
        cluster=tfos.Cluster(2),
        max_restarts=0,
        checkpoint_every_s=0.001,
        run_dir=run_dir,
    )


@pytest.mark.extra
def test_a_killed_run_resumes_with_the_drivers_variables(spark, s3, tmp_path, monkeypatch):
    gate, data, run = job.Gate(tmp_path), f"{s3}/data", f"{s3}/a run#?数"
    checkpoints = Checkpoints(RunFolder(run, 30), tmp_path)
    frame = models.as_frame(spark, models.table(job.STEPS * 16)).select("features", "label")

    def kill_a_worker():
        processes.wait_until(lambda: "step-000000000008" in checkpoints.committed(), "step 8")
        processes.nodes("worker:1")[0].kill()

    # Spark is running already, so only the driver can have told the others of this address.
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        tfos.write_tfrecords(frame, data)
        with pytest.raises(tfos.JobFailed, match="worker:1"):
            job.disturbed(gate, "epoch", 9, kill_a_worker, lambda: train(data, run, gate))
        proxy.requests.clear()
        resumed = train(data, run, gate)
        steps = [each.path.split("/")[-2] for each in proxy.requests if is_state_upload(each)]
        assert steps and min(steps) > "step-000000000008"
        assert job.outcome_of(resumed) == job.outcome_of(train(data, tmp_path / "run", gate))
        predicted = tfos.predict(run, tfos.read_tfrecords(spark, data), x="features")
        assert predicted.dropna().count() == job.STEPS * 16
        assert names(f"{run}/leases") == ["000001.json", "000002.json"]
        assert b"A careless line: <hidden> <hidden>" in contents(f"{run}/logs")


def is_state_upload(request):
    return request.method == "PUT" and request.path.endswith("/state.npz")

"""Prepares MNIST, trains, and publishes the model if it is accurate enough.

Link this file into Airflow's DAG folder. It finds the jobs in the checkout that it lies in, and
takes the site's paths from the Variables `mnist_input`, `mnist_root` and `mnist_spark_conf`.
"""

import hashlib
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import DAG, Param

CHECKOUT = Path(__file__).resolve().parents[1]

INPUT = "{{ var.value.get('mnist_input', 'mnist/raw') }}"
ROOT = "{{ var.value.get('mnist_root', 'mnist') }}"
SPARK_CONF = "{{ var.value.get('mnist_spark_conf', default_spark_conf) }}"
RUN = ROOT + "/runs/{{ folder_name(run_id) }}"


def folder_name(run_id: str) -> str:
    """HDFS refuses the colons in a run's id. The digest keeps ids apart that read alike here."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", run_id).strip("-")[:100]
    return f"{readable}-{hashlib.sha256(run_id.encode()).hexdigest()[:8]}"


def submit(task_id: str, script: str, *arguments: str, **options: Any) -> SparkSubmitOperator:
    return SparkSubmitOperator(
        task_id=task_id,
        name=f"mnist-{task_id}",
        application=str(CHECKOUT / script),
        application_args=list(arguments),
        properties_file=SPARK_CONF,
        # Otherwise YARN's cluster mode is refused unless the ResourceManager's REST API is set up.
        durable=False,
        **options,
    )


with DAG(
    "mnist",
    doc_md=__doc__,
    schedule="0 2 * * *",
    start_date=datetime(2025, 1, 1, tzinfo=UTC),
    catchup=False,
    # Or an older run could publish after a newer one.
    max_active_runs=1,
    default_args={"retries": 2},
    params={
        "epochs": Param(5, type="integer", minimum=1),
        "workers": Param(2, type="integer", minimum=1),
        "ps": Param(1, type="integer", minimum=0),
        "min_accuracy": Param(0.965, type="number", minimum=0, maximum=1),
    },
    user_defined_macros={
        "folder_name": folder_name,
        "default_spark_conf": str(CHECKOUT / "conf/scheduled.conf"),
    },
) as dag:
    prepare = submit(
        "prepare",
        "data_prep/mnist_data_setup.py",
        *("--input", INPUT, "--output", f"{RUN}/tfr", "--overwrite"),
    )
    train = submit(
        "train",
        "jobs/mnist_spark.py",
        *("--mode", "train", "--images", f"{RUN}/tfr/train", "--model", f"{RUN}/model"),
        *("--input_mode", "files", "--epochs", "{{ params.epochs }}"),
        *("--workers", "{{ params.workers }}", "--ps", "{{ params.ps }}"),
        conf={"spark.executor.instances": "{{ params.workers + params.ps }}"},
    )
    evaluate = submit(
        "evaluate",
        "jobs/mnist_spark.py",
        *("--mode", "evaluate", "--images", f"{RUN}/tfr/test", "--model", f"{RUN}/model"),
        *("--input_mode", "files", "--min_accuracy", "{{ params.min_accuracy }}"),
        # A model that falls short will do so again, and looks like any other failure from here.
        retries=1,
    )
    publish = submit(
        "publish",
        "jobs/publish_model.py",
        *("--model", f"{RUN}/model", "--to", f"{ROOT}/published"),
    )
    prepare >> train >> evaluate >> publish

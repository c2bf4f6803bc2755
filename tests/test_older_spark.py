"""The core tests again, on Spark 3.5."""

import os
import subprocess
import sys

import pytest

from tests.commands import ROOT
from tests.sessions import older_spark

# Only what depends on Spark's release. A test that is named here must exist, whatever its marks.
CORE = [
    "tests/test_session.py::test_local_paths_mean_what_they_mean_to_spark",
    "tests/test_session.py::test_hdfs_paths_resolve_while_the_namenode_is_silent",
    "tests/test_session.py::test_the_session_is_found_from_any_thread",
    "tests/test_arrow_batches.py",
    "tests/test_column_types.py::test_random_tables_arrive_exactly[0]",
    "tests/test_column_types.py::test_the_remaining_types_arrive_exactly",
    "tests/test_column_types.py::test_a_wide_table_arrives_exactly",
    "tests/test_column_types.py::test_other_types_are_refused_by_name_before_any_node_starts",
    "tests/test_tfrecords.py",
    "--deselect=tests/test_tfrecords.py::test_on_hdfs",
    "--deselect=tests/test_tfrecords.py::test_a_retried_task",
    "--deselect=tests/test_tfrecords.py::test_an_overwrite_keeps_what_parquet_keeps[dynamic",
    "tests/test_inference.py::test_predictions_keep_every_row_and_column",
    "tests/test_inference.py::test_a_model_that_returns_too_few_results_is_an_error",
    "tests/test_inference.py::test_evaluate_covers_all_rows_of_any_source",
    "tests/test_run.py::test_roles_on_two_cores",
    "tests/test_run.py::test_every_type_arrives_whole",
    "tests/test_run.py::test_the_sessions_settings_reach_every_stage_of_the_query",
    "tests/test_run.py::test_bad_rows_name_their_column",
    "tests/test_compat.py::test_more_nodes_than_slots_share_uneven_partitions_evenly",
    "tests/test_estimator.py::test_reads_the_pipeline_of_the_first_release",
    "tests/test_equivalence.py::test_uneven_and_empty_partitions[all-reduce, shared memory]",
]


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_core_tests_pass():
    env = os.environ | {"PYTHONPATH": str(older_spark())}
    env.pop("SPARK_HOME", None)

    def python(*words):
        done = subprocess.run(
            [sys.executable, *words], cwd=ROOT, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
        return done.stdout

    assert python("-c", "import pyspark; print(pyspark.__version__)").startswith("3.5.")
    print(python("-m", "pytest", "-q", "-m", "", "--durations=15", "-p", "no:cacheprovider", *CORE))

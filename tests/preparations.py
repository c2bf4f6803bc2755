"""Installs and packs ahead of time what the full tests would otherwise stop for."""

import os

from benchmarks import peers
from tests import airflow_site, jvm, sessions, yarn
from tests.commands import ROOT
from tfos_app.yarn import contents, packing

if __name__ == "__main__":
    jvm.record_classes()
    os.environ["TFOS_CACHE_DIR"] = yarn.ARCHIVES
    packing.pack(contents.contents_of([ROOT / "tests/fixtures/requirements.txt"]))
    sessions.older_spark()
    airflow_site.install()
    peers.fetch_hadoop_jar()

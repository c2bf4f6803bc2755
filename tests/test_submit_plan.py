"""What `tfos submit` would run, and what it refuses. No cluster is needed."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import javaproperties
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.commands import ROOT
from tests.stores import write_conf
from tfos_app.cli import app
from tfos_app.deploy.yarn.archive import contents_of
from tfos_app.deploy.yarn.properties import read_properties
from tfos_app.deploy.yarn.tfos_driver import Redactor, escape
from tfos_app.errors import SpecError

JOB = ROOT / "jobs/mnist_spark.py"
YARN = ("--conf-file", ROOT / "conf/yarn.conf")
HDFS = ("--conf", "spark.hadoop.fs.defaultFS=hdfs://127.0.0.1:1")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFOS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HADOOP_USER_NAME", "tester")
    return tmp_path / "cache"


def tfos(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def dry_run(*words):
    return shlex.split(tfos("submit", "--dry-run", *HDFS, *words))


def after(words, flag):
    return words[words.index(flag) + 1]


def test_the_command_for_the_training_job(cache):
    words = dry_run(*YARN, "--queue", "a queue", JOB, "--workers", "4", "--queue", "mine")
    assert os.access(words[0], os.X_OK)
    assert [after(words, flag) for flag in ("--master", "--deploy-mode", "--queue")] == [
        *("yarn", "cluster", "a queue")
    ]
    assert "--num-executors" not in words and "spark.tfos.addExecutors=true" in words
    assert after(words, "--archives") == (
        f"hdfs://127.0.0.1:1/user/tester/.tfos/cache/{contents_of([]).name}#Python"
    )
    assert "spark.executor.memoryOverhead=2432m" in words
    assert words[-5:] == ["mnist_spark.py", "--workers", "4", "--queue", "mine"]
    assert not cache.exists()


def test_executors_with_several_slots_are_larger():
    words = dry_run(*YARN, "--conf", "spark.executor.cores=2", JOB)
    assert "spark.executor.memoryOverhead=4480m" in words


def test_files_named_by_sparks_own_properties_are_shipped():
    words = dry_run("--conf", "spark.files=a.txt", "--conf", "spark.archives=b.zip#b", JOB)
    assert "a.txt" in after(words, "--files").split(",")
    assert "b.zip#b" in after(words, "--archives").split(",")


def test_the_users_own_sizes_stand():
    own = ("--conf", "spark.executor.instances=9", "--conf", "spark.executor.memoryOverhead=7g")
    words = dry_run(*own, JOB)
    assert after(words, "--num-executors") == "9"
    assert "spark.executor.memoryOverhead=7g" in words
    assert "spark.tfos.addExecutors=true" not in words


def test_the_gpu_properties():
    words = dry_run("--conf-file", ROOT / "conf/yarn-gpu.conf", JOB)
    assert "spark.tfos.addExecutors=true" in words
    assert after(words, "--files").startswith("conf/find_gpus.sh,")


def test_client_mode_with_a_ready_archive_and_awkward_words(tmp_path):
    (helper := tmp_path / "my helper.py").touch()
    awkward = ["it's", '"a b"', "$HOME; `id`", "", "\n"]
    options = ("--deploy-mode", "client", "--archive", "hdfs:///env.zip", "--py-files", helper)
    words = dry_run(*options, JOB, *awkward)
    assert after(words, "--archives") == "hdfs:///env.zip#Python"
    assert after(words, "--py-files") == helper.as_uri()
    assert f"spark.pyspark.driver.python={sys.executable}" in words
    assert words[-6:] == [str(JOB), *awkward]


def test_a_local_master_needs_no_archive():
    words = dry_run("--conf-file", ROOT / "conf/local.conf", JOB)
    assert after(words, "--master") == "local[2]"
    assert "--archives" not in words


def test_the_sites_spark_and_its_defaults(tmp_path, monkeypatch):
    for folder in ("bin", "conf", "jars"):
        (tmp_path / folder).mkdir()
    (tmp_path / "jars/spark.jar").touch()
    (tmp_path / "conf/spark-defaults.conf").write_text("spark.yarn.jars local:/a\nspark.x 1\n")
    (tmp_path / "bin/spark-submit").write_text(
        '#!/bin/sh\necho "$@" > "$0.words"\n'
        'while [ "$1" != --properties-file ]; do shift; done; cat "$2" > "$0.file"; exit 7\n'
    )
    (tmp_path / "bin/spark-submit").chmod(0o755)
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    assert not any("spark.yarn.archive" in word for word in dry_run(JOB))
    secret = ("--conf", "spark.hadoop.fs.s3a.secret.key=hush")
    assert "hush" not in " ".join(dry_run(*secret, JOB))
    done = CliRunner().invoke(app, ["submit", "--conf", "spark.master=local", *secret, str(JOB)])
    assert done.exit_code == 7
    assert "hush" not in (tmp_path / "bin/spark-submit.words").read_text()
    sent = read_properties(tmp_path / "bin/spark-submit.file")
    assert (sent["spark.hadoop.fs.s3a.secret.key"], sent["spark.x"]) == ("hush", "1")


@pytest.mark.parametrize(
    ("mode", "then", "killed"),
    [
        ("cluster", "exec sleep 300", ["application_1_2"]),
        ("cluster", "exit 130", ["application_1_2"]),  # as a JVM that has the signal too
        ("client", "exec sleep 300", []),
    ],
)
def test_ctrl_c_ends_spark_submit_and_what_it_sent(tmp_path, monkeypatch, mode, then, killed):
    (tmp_path / "bin").mkdir()
    for name, script in {
        "spark-submit": f'echo $$ > "$0.pid"; kill -INT $PPID; {then}',
        "yarn": 'echo "$@" >> "$0.calls"; echo application_1_2 RUNNING application_1_2',
    }.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bin" / name).chmod(0o755)
    (calls := tmp_path / "bin/yarn.calls").touch()
    write_conf(tmp_path, monkeypatch, [])
    env = dict.fromkeys(("HOME", "SPARK_HOME"), str(tmp_path))
    env["PATH"] = f"{tmp_path}/bin:{os.environ['PATH']}"
    words = ["submit", "--deploy-mode", mode, "--archive", "hdfs:///env.zip", str(JOB)]
    assert CliRunner().invoke(app, words, env=env, catch_exceptions=False).exit_code == 130
    assert not psutil.pid_exists(int((tmp_path / "bin/spark-submit.pid").read_text()))
    assert re.findall(r"-kill (.*)", calls.read_text()) == killed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("missing.py",), "missing.py is not a Python file"),
        (("--conf", "spark.a", JOB), "KEY=VALUE"),
        (("--conf", "fs.defaultFS=x", JOB), "spark.hadoop."),
        (("--conf-file", "missing.conf", JOB), "Cannot read missing.conf"),
        (("--deploy-mode", "clutser", JOB), "cluster or client"),
        (("--archive", "missing.tar.gz", JOB), "missing.tar.gz is not a file"),
        (("--archive", JOB, JOB), "YARN cannot unpack"),
        (("--archive", "hdfs:///a.zip", "-r", JOB, JOB), "Give them to tfos pack"),
        (("--conf", "spark.executor.cores=two", JOB), "whole number"),
        (("--conf", "spark.executor.pyspark.memory=2g", JOB), "address space"),
        (("--conf", "spark.master=local", "--deploy-mode", "cluster", JOB), "are for YARN"),
        ((JOB,), "Set HADOOP_CONF_DIR"),
    ],
)
def test_a_bad_request_sends_nothing(words, message, cache):
    with pytest.raises(SpecError, match=message):
        tfos("submit", *words)
    assert not cache.exists()


def test_pack_overwrites_nothing_and_says_what_it_lacks(tmp_path, monkeypatch):
    (taken := tmp_path / "env.tar.gz").write_text("mine")
    with pytest.raises(SpecError, match="exists"):
        tfos("pack", "--output", taken)
    for name in ("PATH", "MAMBA_EXE", "CONDA_EXE"):
        monkeypatch.setenv(name, "")
    with pytest.raises(SpecError, match="micromamba"):
        tfos("pack")
    assert taken.read_text() == "mine"


def test_a_hang_up_while_packing_leaves_nothing(tmp_path, monkeypatch, cache):
    (conda := tmp_path / "conda").write_text(
        '#!/bin/sh\necho $$ > "$0.pid"; sleep 0.2; kill -HUP $PPID; exec sleep 300'
    )
    conda.chmod(0o755)
    monkeypatch.setenv("MAMBA_EXE", str(conda))
    (cache / "packing-killed").mkdir(parents=True)
    # Under nohup the signal would be ignored.
    command = ["env", "--default-signal=HUP", sys.executable, "-m", "tfos_app", "pack"]
    assert subprocess.run(command, timeout=60).returncode == 129
    assert [path.name for path in cache.iterdir()] == ["lock"]
    assert not psutil.pid_exists(int((tmp_path / "conda.pid").read_text()))


def test_a_job_that_does_not_parse_is_refused_with_its_line(tmp_path):
    (job := tmp_path / "job.py").write_text("x = 1\ndef (")
    with pytest.raises(SpecError, match=r"job\.py, line 2"):
        dry_run(job)


def test_the_archive_is_named_by_its_content(tmp_path):
    (package := tmp_path / "mine").mkdir()
    (tmp_path / "more.txt").write_text("six\n")
    (file := tmp_path / "requirements.txt").write_text(f"-r more.txt\n{package}\n")
    first = contents_of([file])
    assert not any(pin.startswith(("pyspark", "py4j")) for pin in first.pins)
    assert any(pin.startswith("tensorflow==") for pin in first.pins)
    file.write_bytes(f"# note\r\n-r more.txt \r\n\r\n{package}".encode("utf-16"))
    assert contents_of([file]).name == first.name
    (package / "code.py").write_text("x = 1")
    second = contents_of([file]).name
    (tmp_path / "more.txt").write_text("six==1.17.0\n")
    assert len({first.name, second, contents_of([file]).name, contents_of([]).name}) == 4


@pytest.mark.parametrize(("place", "is_code"), [("dist", False), ("mine/dist", True)])
def test_only_a_projects_own_build_folders_are_no_part_of_it(tmp_path, place, is_code):
    (folder := tmp_path / "project" / place).mkdir(parents=True)
    (tmp_path / "project/pyproject.toml").touch()
    (file := tmp_path / "requirements.txt").write_text(str(tmp_path / "project"))
    before = contents_of([file]).name
    (folder / "normal.py").write_text("x = 1")
    assert (contents_of([file]).name != before) == is_code


@pytest.mark.parametrize("line", ["libs/mine[a]", "-f libs/mine", "libs/mine/a.tar.gz"])
def test_a_change_to_a_local_requirement_renames_the_archive(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "libs/mine").mkdir(parents=True)
    (file := tmp_path / "requirements.txt").write_text(line)
    names = set()
    for content in "12":
        (tmp_path / "libs/mine/a.tar.gz").write_text(content)
        names.add(contents_of([file]).name)
    assert len(names) == 2


@pytest.mark.parametrize(("text", "message"), [("-r r.txt", "name itself"), ("a\n-e .", "line 2")])
def test_requirements_that_cannot_travel(tmp_path, text, message):
    (tmp_path / "r.txt").write_text(text)
    with pytest.raises(SpecError, match=message):
        contents_of([tmp_path / "r.txt"])


@pytest.fixture(scope="module")
def conf_file(tmp_path_factory):
    return Path(tmp_path_factory.mktemp("properties"), "spark.conf")


@given(
    st.dictionaries(
        st.from_regex(r"spark\.[a-zA-Z.]{1,9}", fullmatch=True), st.text().map(str.strip)
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n  "]),
    st.sampled_from(["=", " = ", "\t", ": ", "\xa0 \xa0"]),
)
def test_properties_as_people_save_them(conf_file, properties, encoding, line_end, separator):
    text = javaproperties.dumps(properties, separator=separator, timestamp=False)
    conf_file.write_bytes(f"# mine\n{text}".replace("\n", line_end).encode(encoding))
    assert read_properties(conf_file) == properties


@given(st.binary(max_size=60))
def test_any_bytes_are_read_or_refused(conf_file, data):
    conf_file.write_bytes(data)
    try:
        assert all(name.startswith("spark.") for name in read_properties(conf_file))
    except SpecError as error:
        assert str(conf_file) in str(error)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"spark.a 1\n\nSpark.b 2", "line 3: 'Spark.b'"),
        (b"spark.a 1\nspark.b C:\\users", "line 2.*backslash"),
        (b"spark.a 1\nspark.b caf\xe9", "line 2, is not UTF-8"),
        (b"#" * (2 << 20), "limit of 1 MB"),
    ],
    ids=["case", "backslash", "latin-1", "large"],
)
def test_bad_properties_are_refused_with_their_line(conf_file, data, message):
    conf_file.write_bytes(data)
    with pytest.raises(SpecError, match=message):
        read_properties(conf_file)


@given(st.text())
def test_an_escaped_word_has_nothing_that_yarn_would_expand(word):
    assert unquote(escape(word)) == word
    assert not set(escape(word)) & set("{<`$'\"\\\n")


PRINTS_SECRETS = """
import os, sys, time
print("a dummy-pröp", end="", flush=True)
time.sleep(0.2)
print("erty,", os.environ["MY_API_KEY"], "and dummy-site-key")
print([("spark.hadoop.fs.s3a.secret.key", "dummy-set/in+code")], "AWS_SESSION_TOKEN=dummy-too")
sys.stderr.write("token: unchanged; dummy-pröperty")
"""


def test_the_drivers_output_passes_through_the_store_without_secrets(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(PRINTS_SECRETS)
    (tmp_path / "__spark_conf__").mkdir()
    properties = {"spark.db.api-key": "dummy-pröperty", "spark.app.name": "unchanged"}
    (tmp_path / "__spark_conf__/__spark_conf__.properties").write_text(
        javaproperties.dumps(properties, ensure_ascii=False), "utf-8"
    )
    write_conf(tmp_path, monkeypatch, [("fs.s3a.secret.key", "dummy-site-key")])
    monkeypatch.setenv("MY_API_KEY", "dummy-variable")
    command = [
        sys.executable,
        ROOT / "tfos_app/deploy/yarn/tfos_driver.py",
        tmp_path / "sent",
        "job.py",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    sent = {1: "", 2: ""}
    for file in sorted((tmp_path / "sent").iterdir()):
        for number, text in json.loads(file.read_text())["output"]:
            sent[number] += text
    assert sent == {
        1: "a <hidden>, <hidden> and <hidden>\n"
        "[('spark.hadoop.fs.s3a.secret.key', '<hidden>')] AWS_SESSION_TOKEN=<hidden>\n",
        2: "token: unchanged; <hidden>",
    }


def test_an_endless_line_is_passed_on_without_its_secrets():
    redactor, line = Redactor(["dummy-secret"]), "x dummy-secret" * 50_000
    pieces = [redactor.add(line[start : start + 1001]) for start in range(0, len(line), 1001)]
    assert any(pieces)
    assert "".join(pieces) + redactor.rest() == "x <hidden>" * 50_000

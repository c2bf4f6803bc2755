"""`tfos launch`: processes, their variables, limits and containers, on every launcher."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from tests import processes
from tests.commands import AWKWARD, ROOT, run, tfos_command
from tfos_app.cli import app
from tfos_app.errors import TfosError

ROLES = [{"Name": "ps", "Cpu": 3}, {"Name": "worker", "Procs": 2, "Cpu": 0.5}]
ONE = [{"Name": "worker"}]
# Each process saves its variables. The workers end once the ps has, and it waits to be stopped.
RECORD = """
trap 'touch "$OUT/stopped"; exit' TERM
env -0 >"$OUT/$TASK_ROLE-$TASK_INDEX"; echo "hello from $TASK_ROLE"
until [ "$TASK_ROLE" = worker ] && [ -s "$OUT/ps-0" ]; do sleep 0.1; done
"""


def arguments(tmp_path, *options, **keys):
    (tmp_path / "job.json").write_text(json.dumps({"LogDir": "log"} | keys))
    return ["launch", "-c", tmp_path / "job.json", "-t", "tensorflow", *options]


def launch(tmp_path, *options, status=0, env=None, **keys):
    return tfos_command(
        *arguments(tmp_path, *options, **keys), cwd=tmp_path, status=status, env=env
    )


def recorded(file):
    return dict(item.split("=", 1) for item in file.read_text().split("\0") if item)


@pytest.fixture(
    params=["local", *(pytest.param(k, marks=pytest.mark.full) for k in ("spark", "slurm", "ssh"))]
)
def launcher_options(request, tmp_path):
    if request.param == "ssh":
        (tmp_path / "hosts").write_text("127.0.0.2 ps\n127.0.0.3\n")
        return ["--hosts", tmp_path / "hosts", "--ssh", shlex.join(request.getfixturevalue("ssh"))]
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    return ["--launcher", request.param]


def test_each_process_gets_its_variables_and_servers_are_stopped(tmp_path, launcher_options):
    (out := tmp_path / AWKWARD).mkdir()
    env = {"OUT": str(out), "TEXT": f" {AWKWARD}\n"}
    options = [*launcher_options, "-p", "Roles.0.Cpu=2"]
    printed = launch(tmp_path, *options, Roles=ROLES, Cmd=RECORD, Env=env)
    hosts = json.loads(recorded(out / "ps-0")["TF_CONFIG"])["cluster"]
    assert len({*hosts["ps"], *hosts["worker"]}) == 3
    for role, index, threads in (("ps", 0, "2"), ("worker", 0, "1"), ("worker", 1, "1")):
        seen = recorded(out / f"{role}-{index}")
        assert (seen["TEXT"], seen["TF_NUM_INTRAOP_THREADS"]) == (env["TEXT"], threads)
        assert json.loads(seen["TF_CONFIG"])["task"] == {"type": role, "index": index}
        assert {r: seen[f"HOSTLIST_{r.upper()}"].split(",") for r in hosts} == hosts
        assert "site-packages" not in seen.get("PYTHONPATH", "")
    assert (out / "stopped").exists() and "[ps:0] hello from ps" in printed
    assert "[worker:1] hello from worker" in next(tmp_path.glob("log/job-*/logs/*")).read_text()


def test_a_command_can_listen_on_its_port(tmp_path):
    code = "import os, socket; socket.socket().bind(('', int(os.environ['HOSTLIST_A'][10:])))"
    assert "Logs: " in launch(tmp_path, Roles=[{"Name": "a"}], Cmd=[sys.executable, "-c", code])


FAIL = 'if [ $TASK_INDEX = 1 ]; then echo no data; exit 3; fi; sleep $WAIT; touch "done-$TASK_ROLE"'


@pytest.mark.full
def test_abort_on_fail(tmp_path):
    keys = {"Roles": ROLES[1:], "Cmd": FAIL, "status": 1}
    printed = launch(tmp_path, Env={"WAIT": 200}, **keys)
    assert re.search(r"Root cause: worker:1 on \S+, failed, exit code 3\n  \| no data\n$", printed)
    assert not (tmp_path / "done-worker").exists()
    printed = launch(tmp_path, Env={"WAIT": 2}, AbortOnFail=False, **keys)
    assert "Failed: worker:1 (exit code 3)" in printed and (tmp_path / "done-worker").exists()


@pytest.mark.full
def test_sigterm_lets_the_commands_save_their_work(tmp_path):
    command = "trap 'sleep $TASK_INDEX; touch saved-$TASK_INDEX; exit 1' TERM; touch up-$TASK_INDEX"
    words = arguments(tmp_path, Roles=ROLES[1:], Cmd=f"{command}; while :; do sleep 0.1; done")
    driver = subprocess.Popen([sys.executable, "-m", "tfos_app", *words], cwd=tmp_path)
    try:
        processes.wait_until(lambda: len(list(tmp_path.glob("up-*"))) == 2, "the commands")
        driver.terminate()
        assert driver.wait(60) == -signal.SIGTERM
    finally:
        driver.kill()
    assert len(list(tmp_path.glob("saved-*"))) == 2


@pytest.mark.full
def test_mem_limits_what_is_resident_and_not_what_is_mapped(tmp_path):
    code = (
        "import mmap, time; mapped = mmap.mmap(-1, 2 << 30); time.sleep(1); print('mapped')\n"
        "held = b'x' * (300 << 20); time.sleep(200)"
    )
    roles = [{"Name": "worker", "Mem": 100}]
    printed = launch(tmp_path, Roles=roles, Cmd=[sys.executable, "-c", code], status=1)
    assert re.search(r"\| mapped\n  \| Killed: it held \d+ MB, and Mem is 100", printed)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"Image": "trainer"}, [], "has no docker, podman or apptainer. .* --no-container"),
        ({"Image": "a", "Volmap": {"/": "/b"}}, ["--no-container"], "Volmap needs bubblewrap"),
        ({"User": "nobody-at-all"}, [], "User nobody-at-all does not exist"),
        ({}, ["-t", "mpich"], "-t mpich is not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, monkeypatch, keys, options, message):
    monkeypatch.chdir(tmp_path)
    words = map(str, arguments(tmp_path, *options, Roles=ONE, Cmd="true", **keys))
    with pytest.raises(TfosError, match=message):
        CliRunner().invoke(app, list(words), env={"PATH": ""}, catch_exceptions=False)
    assert not (tmp_path / "log").exists()


@pytest.mark.full
def test_no_container_still_applies_volmap_and_user(tmp_path):
    (volume := tmp_path / AWKWARD).mkdir()
    (other := tmp_path / "other").mkdir()
    top, nested = f"/tfos-{uuid.uuid4().hex}", f"/usr/tfos-{uuid.uuid4().hex}/data"
    keys = {"Image": "trainer", "Volmap": {str(volume): top, "other": nested}, "Env": {"OUT": top}}
    command = f"touch {nested}/made; ! touch /usr/lost 2>/dev/null || exit 9; {RECORD}"
    printed = launch(tmp_path, "--no-container", Roles=ROLES, Cmd=command, **keys)
    assert "Image trainer: not used" in printed
    assert (volume / "stopped").exists() and (other / "made").exists()
    assert not Path(top).exists() and not Path(nested).parent.exists()
    # Like /tmp, a cluster's scratch folder is often sticky.
    (scratch := tmp_path / "scratch").mkdir()
    scratch.chmod(0o1777)
    keys = {"Cmd": f"! touch {scratch}/lost", "Volmap": {"other": f"{scratch}/data"}}
    assert "Read-only file system" in launch(tmp_path, Roles=ONE, **keys)
    assert "[worker:0] nobody\n" in launch(tmp_path, Roles=ONE, Cmd="id -un", User="nobody")
    printed = launch(tmp_path, Roles=ONE, Cmd="true", Volmap={"/no/such": "/job"}, status=1)
    assert "Volmap: /no/such does not exist" in printed


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    """Variables for a Podman with a store of its own, which holds an image of this host's shell."""
    folder = tmp_path_factory.mktemp("podman")
    programs = [shutil.which(name) for name in ("sh", "env", "sleep", "touch", "id")]
    libraries = set(re.findall(r"(/\S+) \(0x", run("ldd", *programs)))
    for source, target in [
        *((p, f"/bin/{Path(p).name}") for p in programs),
        *((x, x) for x in libraries),
    ]:
        (copy := folder / "root" / target[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver="vfs"\ngraphroot="{folder}/store"\nrunroot="{folder}/run"\n'
    )
    (folder / "containers.conf").write_text(
        '[containers]\ndefault_ulimits=["nofile=1024:1024", "nproc=1024:1024"]\n'
        f'[engine]\nruntime="runc"\ncgroup_manager="cgroupfs"\n'
        f'events_logger="none"\ntmp_dir="{folder}/tmp"\n'
    )
    env = os.environ | {
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "CONTAINERS_CONF": str(folder / "containers.conf"),
    }
    run("tar", "-cf", folder / "root.tar", "-C", folder / "root", ".")
    run("podman", "import", folder / "root.tar", "localhost/shell", env=env)
    yield env
    run("podman", "rm", "--all", "--force", "--time=0", env=env)


def await_no_container(env):
    processes.wait_until(lambda: not run("podman", "ps", "-aq", env=env), "the containers' end", 60)


@pytest.mark.full
def test_podman_gets_image_volmap_user_and_env(tmp_path, podman):
    (volume := tmp_path / f"{AWKWARD}, f:g").mkdir()
    volume.chmod(0o777)
    env = {"OUT": "/job", "TEXT": f"{AWKWARD}\n", "HOME": AWKWARD}
    keys = {"Image": "localhost/shell", "User": "1234", "Volmap": {str(volume): "/job"}, "Env": env}
    roles = [role | {"Mem": 100} for role in ROLES]
    command = f"[ ! -e /etc/debian_version ] || exit 9; {RECORD}"
    launch(tmp_path, "--runtime", "podman", env=podman, Roles=roles, Cmd=command, **keys)
    assert recorded(volume / "worker-1").items() >= (env | {"TASK_INDEX": "1"}).items()
    assert (volume / "stopped").stat().st_uid == 1234
    await_no_container(podman)


@pytest.mark.full
def test_a_killed_launch_leaves_no_container(tmp_path, podman):
    keys = {"Image": "localhost/shell", "Volmap": {str(tmp_path): "/job"}, "Roles": ONE}
    words = arguments(tmp_path, "--runtime", "podman", Cmd="touch /job/up; sleep 300", **keys)
    driver = subprocess.Popen([sys.executable, "-m", "tfos_app", *words], cwd=tmp_path, env=podman)
    try:
        processes.wait_until((tmp_path / "up").exists, "the container")
        family = psutil.Process(driver.pid).children(recursive=True)
    finally:
        driver.kill()
        driver.wait()
    processes.await_gone(family)
    await_no_container(podman)


@pytest.mark.full
@pytest.mark.parametrize("issync", [0, 1])
@pytest.mark.extra
def test_the_mnist_job_file_trains(tmp_path, shared_data, issync):
    changes = f"Env.DATA_DIR={shared_data / 'mnist'}&Env.ISSYNC={issync}&Env.TRAIN_STEPS=1200"
    places = f"Env.TRAIN_DIR={tmp_path / 'model'}&LogDir={tmp_path / 'log'}"
    printed = tfos_command(
        "launch", "-c", "conf/mnist-job.json", "-p", changes, "-p", places, cwd=ROOT
    )
    assert float(re.search(r"Training accuracy: (\S+)%", printed)[1]) > 93
    assert list(tmp_path.glob("model/checkpoints/step-*1200*"))
    assert list(tmp_path.glob("model/summaries/**/events.out.tfevents.*"))
    assert (tmp_path / "model/model.keras").exists()

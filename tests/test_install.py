"""`tfos demo` runs from the checkout, and from an installation outside it."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.commands import ROOT

OLDEST = ROOT / "tests" / "oldest-constraints.txt"


def run(*command, cwd):
    env = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("PYSPARK", "PYTHONPATH", "SPARK"))
    }
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def assert_demo_works(program, folder):
    printed = run(program, "demo", "--out", folder / "out", cwd=folder)
    assert "Epoch 10/10 [====================]" in printed
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1]) > 85
    assert (folder / "out/run/model.keras").exists()


@pytest.mark.full
@pytest.mark.extra
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("source", ["wheel, newest", "git, oldest"])
def test_the_demo_of_an_installed_copy(tmp_path, source):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    if source.startswith("wheel"):
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        target, constraints = next(tmp_path.glob("*.whl")), ROOT / "constraints.txt"
    else:
        target, constraints = f"git+{ROOT.as_uri()}", OLDEST
    run(
        "env/bin/pip", "install", "--quiet", "--no-compile", target, "-c", constraints, cwd=tmp_path
    )
    try:
        assert_demo_works(tmp_path / "env/bin/tfos", tmp_path)
    finally:
        run("rm", "-rf", "env", cwd=tmp_path)


@pytest.mark.full
def test_the_demo(tmp_path):
    assert_demo_works(ROOT / "build.sh", tmp_path)


def test_the_oldest_versions_are_the_declared_minimums():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    minimums = [re.sub(">=([^,]*).*", r"==\1", each) for each in project["dependencies"]]
    assert [line for line in OLDEST.read_text().splitlines() if line[0] != "#"] == minimums

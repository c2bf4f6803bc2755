"""Follows the workflow as Oozie would: each shell action in a fresh folder with its files."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from lxml import etree

from tests.commands import PYTHONPATH, ROOT

FOLDER = ROOT / "jobs/oozie"
JOB_ID = "0000007-270101020000000-oozie-oozi-W"


def job_properties():
    lines = (FOLDER / "job.properties").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))


def expand(text, properties):
    """The little of Oozie's expression language that our files use. Anything else raises."""
    known = properties | {"wf:id()": JOB_ID, "wf:user()": "someone"}

    def value(match):
        terms = [expand(known[name], properties) for name in match[1].split(" + ")]
        return terms[0] if len(terms) == 1 else str(sum(map(int, terms)))

    return re.sub(r"\$\{(.*?)\}", value, text)


class Workflow:
    def __init__(self, scratch, **settings):
        self.tree = etree.parse(FOLDER / "workflow.xml")
        self.properties = job_properties() | {key: str(value) for key, value in settings.items()}
        self.scratch = scratch
        self.output = ""

    def follow(self):
        """The names of the nodes that it passes."""
        path = [self.tree.find("{*}start").get("to")]
        while (action := self.tree.find(f"{{*}}action[@name='{path[-1]}']")) is not None:
            outcome = "ok" if self._run(action.find("{*}shell")) == 0 else "error"
            path.append(action.find(f"{{*}}{outcome}").get("to"))
        return path

    def _run(self, shell):
        def values(tag):
            return [expand(each.text, self.properties) for each in shell.findall(f"{{*}}{tag}")]

        container = Path(tempfile.mkdtemp(dir=self.scratch))
        for source, name in (file.split("#") for file in values("file")):
            (container / name).symlink_to(source)
        env = os.environ | {"PYTHONPATH": PYTHONPATH}
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        done = subprocess.run(
            [Path(*values("exec")).name, *values("argument")],
            cwd=container,
            env=env | dict(pair.split("=", 1) for pair in values("env-var")),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        self.output += done.stdout
        return done.returncode

"""The manual's links, its reference, and the examples that need no service."""

import ast
import contextlib
import inspect
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import tfos_app
from tests import surface
from tests.commands import ROOT, run
from tests.drivers import Driver
from tfos_app.cli import app

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
GUIDES = [page for page in PAGES if page != surface.PAGE]
DECODING = """
from tfos_app.data.objects import from_function
png = tf.io.encode_png(tf.zeros((5, 7, 1), tf.uint8)).numpy()
print(from_function("decode", decode({"image": [png]}), 1, ["image"])["image"].shape)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def test_the_public_surface_is_as_written():
    assert surface.page() == surface.PAGE.read_text(), "if meant, run: python -m tests.surface"


def test_every_public_name_and_argument_is_documented():
    assert sorted(" ".join(surface.TOPICS.values()).split()) == sorted(tfos_app.__all__)
    assert surface.undocumented() == []


def test_a_docstring_that_leaves_something_out_is_noticed():
    def scale(rows, by, *, exact=False):
        """Scales the rows.

        Args:
            rows: The rows, which
                may be many.
            exact: Whether to refuse rounding.
        """

    entry = surface.function_entry("scale", scale)
    assert entry.arguments["rows"] == "The rows, which may be many."
    assert list(surface.gaps(entry)) == ["scale(by)"]
    assert list(surface.gaps(surface.function_entry("bare", lambda: None))) == ["bare"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in map(surface.anchor, headings), f"{path}#{anchor}"


def test_the_index_has_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (DOCS / "README.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")} - {"README.md"}


def test_every_call_fits_its_signature():
    """This covers the examples that need a cluster too."""
    trees = [ast.parse(block) for page in GUIDES for block in blocks(page, "python")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    ours = [call for call in calls if re.fullmatch(r"tfos\.\w+", ast.unparse(call.func))]
    assert ours
    for call in ours:
        signature = inspect.signature(getattr(tfos_app, call.func.attr))
        named = [keyword.arg for keyword in call.keywords]
        bind = signature.bind_partial if None in named else signature.bind  # as for `**columns`
        bind(*call.args, **dict.fromkeys(filter(None, named)))


def test_every_command_has_the_options_shown():
    script = "".join(block for page in GUIDES for block in blocks(page, "sh"))
    lines = re.findall(r"(?m)^tfos (.*)", script.replace("\\\n", ""))
    assert lines
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_parser(typer.Context(command, **command.context_settings)).parse_args(words)


def test_the_versions_are_those_that_pip_admits():
    page = " ".join((DOCS / "installation.md").read_text().lower().split())
    required = (ROOT / "pyproject.toml").read_text()
    caps = re.findall(r'"(keras|tensorflow|pyspark|numpy)>=([\d.]+),<(\d+)\.(\d+)"', required)
    assert len(caps) == 4
    for name, oldest, major, minor in caps:
        assert f"| {name} | {oldest} to {major}.{int(minor) - 1}" in page


def convert(folder, number):
    """What each of the commands in a block of the page on converting prints."""
    block = blocks(DOCS / "convert.md", "sh")[number].replace("\\\n", "")
    with contextlib.chdir(folder):
        done = [CliRunner().invoke(app, shlex.split(line)[1:]) for line in block.splitlines()]
    assert [each.exit_code for each in done] == [0] * len(done), [each.output for each in done]
    return [each.output for each in done]


def test_the_commands_that_convert(tmp_path):
    (tmp_path / "houses.csv").write_text("id,price\n1,1.5\n2,20\n3,\n")
    assert ["3 rows" in output for output in convert(tmp_path, 0)] == [True] * 3


def run_blocks(driver, page, count=None, before="", after=""):
    """What a page's first Python blocks print, with folders in place of the stores."""
    imports = "import os, keras, tfos_app as tfos"
    code = "\n".join([imports, before, *blocks(page, "python")[:count], after])
    code = re.sub(r"(hdfs|s3|obs):///?|/tmp/", "stores/", code)

    known = len(driver.output)
    # The names last from call to call, as in a reader's notebook.
    driver.call(lambda spark: exec(code, vars(spark).setdefault("names", {"spark": spark})))
    return driver.output[known:]


def shell(folder, page, number=0):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return run("bash", "-ec", blocks(DOCS / page, "sh")[number], cwd=folder, env=env)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, forked_nodes):
    """A clone, with MNIST's records."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("conf", "data_prep", "jobs", "tfos_app"):
        (folder / name).symlink_to(ROOT / name)
    assert "3,000 rows" in convert(folder, 1)[0]
    return folder


@pytest.fixture(scope="module")
def driver(checkout):
    with Driver(checkout, "local[2]", env={"PYTHONUNBUFFERED": "1"}) as driver:
        yield driver


@pytest.mark.full
def test_the_readmes_example(driver):
    assert "|prediction|" in run_blocks(driver, ROOT / "README.md", 1).replace(" ", "")


@pytest.mark.full
def test_the_examples_of_training(driver):
    assert "val_accuracy" in run_blocks(driver, DOCS / "training.md")
    assert "'accuracy'" in run_blocks(driver, DOCS / "local.md")


@pytest.mark.full
@pytest.mark.parametrize(
    ("page", "count", "before", "after", "shown"),
    [
        ("inference", None, "", "print(os.listdir('hdfs:///models/prices/versions'))", "000001-"),
        ("spark-ml", None, "", "", "probability"),
        ("tensorflowonspark", None, "", "", "332833500"),
        ("contributing", None, "", "", "nice"),
        ("clusters", None, "", "", "worker:3"),
        ("custom-code", None, "", "print('sum', sum(result.values.values()))", "sum 1000"),
        ("hosts", 1, "", "", "-p 2200"),
        ("storage", None, "tfos.sync('mnist', 's3://data/mnist')", "print(result)", "_SUCCESS"),
        ("summaries", None, "", "print(os.listdir('s3://bucket/logs/train'))", "tfevents"),
        ("data", None, "", "", "[0.5, 1.5]"),
        ("convert", None, "import tensorflow as tf", DECODING, "(1, 64, 64, 3)"),
    ],
    ids=lambda value: value if (DOCS / f"{value}.md") in PAGES else "",
)
def test_the_examples_run(driver, page, count, before, after, shown):
    assert shown in run_blocks(driver, DOCS / f"{page}.md", count, before, after)


@pytest.mark.full
@pytest.mark.extra
def test_the_commands_of_the_example_jobs(checkout):
    assert "Wrote 3,000 digits" in shell(checkout, "convert.md", 2)
    shell(checkout, "local.md")
    shutil.copytree(checkout / "local_model", checkout / "mnist_model")
    assert re.search(r"(?s)Accuracy: .*Predictions: scored", shell(checkout, "inference.md"))
    shutil.rmtree(checkout / "mnist_model")
    assert "--ntasks=5" in shell(checkout, "job-files.md")

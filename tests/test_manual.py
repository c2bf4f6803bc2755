"""The manual's links, its reference, and the examples that need no more than local Spark."""

import os
import re
import shlex

import pytest

from tests import surface
from tests.commands import ROOT
from tests.drivers import Driver
from tests.test_convert import CLEAN, tfos

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_public_surface_is_as_written():
    assert surface.page() == surface.PAGE.read_text(), "if meant, run: python -m tests.surface"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_has_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (DOCS / "README.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")} - {"README.md"}


def test_the_commands_that_convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "houses.csv").write_text(CLEAN)
    lines = blocks(DOCS / "data.md", "sh")[0].splitlines()
    assert ["3 rows" in tfos(*shlex.split(line)[1:]) for line in lines] == [True] * 3


@pytest.mark.full
def test_the_examples_run(tmp_path):
    shown = {
        "data": "[0.5, 1.5]",
        "inference": "'mae'",
        "spark-ml": "probability",
        "tensorflowonspark": "332833500",
        "clusters": "",
        "contributing": "nice",
    }

    def example_job(spark):
        from tests.test_mnist_formats import script

        script("jobs/reviews.py", spark, "train_and_score", "--model", "reviews_model")

    with Driver(tmp_path, "local[2]", env={"PYTHONUNBUFFERED": "1"}) as driver:
        for name, text in shown.items():
            code, before = "\n".join(blocks(DOCS / f"{name}.md", "python")), len(driver.output)
            code = f"import tfos_app as tfos\n{code}"
            driver.call(lambda spark, code=code: exec(code, {"spark": spark}))
            assert text in driver.output[before:], name
        driver.call(example_job)
        # Answering from the review alone would give 94%.
        assert float(re.search(r"Accuracy: ([\d.]+)%", driver.output)[1]) > 96
    assert "pipeline" in os.listdir(tmp_path)

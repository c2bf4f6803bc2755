"""The Oozie files: against Oozie's schemas, and by running the commands that they hold."""

import copy
import json

import pytest
from lxml import etree

from tests.commands import ROOT
from tests.oozie_workflow import FOLDER, JOB_ID, Workflow, expand, job_properties
from tfos_app.mnist.data import SAMPLE_DIR

SCHEMAS = {
    "uri:oozie:workflow:1.0": "oozie-workflow-1.0.xsd",
    "uri:oozie:shell-action:1.0": "shell-action-1.0.xsd",
    "uri:oozie:coordinator:0.5": "oozie-coordinator-0.5.xsd",
}


def schema_in(folder):
    """All at once, because the workflow's schema leaves an action's body to that action's."""
    xs = "{http://www.w3.org/2001/XMLSchema}"
    root = etree.Element(f"{xs}schema")
    for namespace, name in SCHEMAS.items():
        location = (folder / name).absolute().as_uri()
        etree.SubElement(root, f"{xs}import", namespace=namespace, schemaLocation=location)
    return etree.XMLSchema(root)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "required"), [("workflow.xml", "exec"), ("coordinator.xml", "app-path")]
)
def test_the_files_follow_oozie_s_schemas(shared_data, name, required):
    schema, document = schema_in(shared_data / "oozie"), etree.parse(FOLDER / name)
    schema.assertValid(document)
    # The schemas must reach the innermost elements, or the line above would prove little.
    element = (damaged := copy.deepcopy(document)).find(f".//{{*}}{required}")
    element.getparent().remove(element)
    assert not schema.validate(damaged)


def test_job_properties_define_all_that_the_files_use():
    properties = job_properties() | {"checkout": str(ROOT)}
    workflow, coordinator = (etree.parse(FOLDER / f"{n}.xml") for n in ("workflow", "coordinator"))
    texts = workflow.xpath("/*/*[local-name() != 'kill']//text()") + coordinator.xpath("//@*")
    assert all("${" not in expand(text, properties) for text in texts)
    assert set(workflow.xpath("//@to")) <= set(workflow.xpath("/*/*/@name"))
    paths = [
        properties["oozie.coord.application.path"],
        coordinator.findtext(".//{*}app-path"),
        *(file.text.split("#")[0] for file in workflow.iter("{*}file")),
    ]
    assert [path for path in paths if not (ROOT / expand(path, properties)).is_file()] == []


def test_any_failure_ends_the_workflow():
    workflow = etree.parse(FOLDER / "workflow.xml")
    targets = {error.get("to") for error in workflow.iter("{*}error")}
    assert targets == {workflow.find("{*}kill").get("name")}


@pytest.mark.full
@pytest.mark.extra
@pytest.mark.usefixtures("forked_nodes")
def test_the_commands_train_and_publish(tmp_path):
    root = tmp_path / "it's $HOME; <a & b>"
    (no_hadoop := tmp_path / "hadoop").mkdir()
    workflow = Workflow(
        tmp_path,
        checkout=ROOT,
        sparkConf=ROOT / "conf/local.conf",
        hadoopConfDir=no_hadoop,
        input=SAMPLE_DIR,
        root=root,
        epochs=3,
        minAccuracy=0.7,
    )
    steps = ["prepare", "train", "evaluate", "publish", "done"]
    assert workflow.follow() == steps, workflow.output[-5000:]
    assert "Accuracy: " in workflow.output
    run = root / "runs" / JOB_ID / "model"
    assert (root / "published/model.keras").read_bytes() == (run / "model.keras").read_bytes()
    assert len(json.loads((run / "metrics.json").read_text())["loss"]) == 3

"""What Spark's tasks run to read and write TFRecords: Arrow batches in, Arrow batches out."""

import json
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from tfos_app.errors import SpecError
from tfos_app.formats.example import FeatureType, Survey, conform
from tfos_app.formats.files import Split, naming_file, read_split, survey_split
from tfos_app.formats.messages import Kind
from tfos_app.formats.output import StagedOutput
from tfos_app.task_errors import marking_errors

Batches = Iterable[pa.RecordBatch]

REPORT_SCHEMA = "report string"


def survey_task(splits: Sequence[Split], indexes: Batches) -> Iterator[pa.RecordBatch]:
    """Reports the features of some splits. Bad data is reported too, as a retry cannot help."""
    survey = Survey()
    try:
        for split in _chosen(splits, indexes):
            survey_split(split, survey)
    except SpecError as error:
        yield _report(json.dumps({"error": str(error)}))
    else:
        features = {name: (seen.kind, seen.scalar) for name, seen in survey.features.items()}
        yield _report(json.dumps({"features": features}))


def merge_surveys(uri: str, reports: Iterable[str]) -> pa.Schema:
    """The schema that fits the reports of all the `survey_task`s."""
    survey = Survey()
    for report in map(json.loads, reports):
        if "error" in report:
            raise SpecError(report["error"])
        with naming_file(uri):
            for name, (kind, scalar) in report["features"].items():
                survey.add_features({name: FeatureType(kind and Kind(kind), scalar)})
    return survey.schema()


def read_task(
    splits: Sequence[Split], schema: pa.Schema, indexes: Batches
) -> Iterator[pa.RecordBatch]:
    for split in _chosen(splits, indexes):
        for lists in read_split(split, schema.names):
            with naming_file(split.uri):
                batch = conform(lists, schema)
            yield batch


def write_task(
    output: StagedOutput, names: Sequence[str], batches: Batches
) -> Iterator[pa.RecordBatch]:
    """Stages a partition under these column names, and reports the file's name."""
    with marking_errors():
        part = output.write_part(batch.rename_columns(names) for batch in batches)
    if part:
        yield _report(part)


def _chosen(splits: Sequence[Split], indexes: Batches) -> list[Split]:
    return [splits[index] for batch in indexes for index in batch.column(0).to_pylist()]


def _report(text: str) -> pa.RecordBatch:
    return pa.record_batch({"report": [text]})

"""What the stored model must know of its columns. Each worker looks through its own rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from tfos_app.data.columns import Schema, type_of
from tfos_app.data.feed.packed import Rows
from tfos_app.models.columns import names_in
from tfos_app.models.inputs import LONGEST
from tfos_app.models.saving.stored_inputs import StoredInputs
from tfos_app.models.scoring import are_alike
from tfos_app.models.tensors import is_ragged, longest_in, tensors
from tfos_app.training.batches import plain_batches
from tfos_app.training.needed_columns import Trial
from tfos_app.training.preparation import Preparation
from tfos_app.training.setup import Setup

_SAMPLE_ROWS = 8


def survey(setup: Setup) -> StoredInputs:
    """Every worker calls this, and the chief's result counts."""
    config, uses = setup.config, setup.config.uses
    made = replace(setup.source.preparation, shard=setup.source.shard.whole)
    schema = {name: kind for name, kind in made.shard.dataset.schema.items() if not kind.problem}
    needs, for_targets = [*dict.fromkeys(names_in("x", uses.x))], list[str]()
    if config.preprocess:
        trial = Trial(config.preprocess, partial(made.first_rows.batch, schema), schema, uses)
        needs, for_targets = _needs_and_targets(trial, made)
    stored = StoredInputs(
        x=uses.x,
        y=uses.y,
        fill=config.fill or {},
        columns=schema,
        has_preprocess=bool(config.preprocess),
        needs=needs,
        for_targets=for_targets,
        pad_to=_least_lengths(setup, made, schema),
    )
    return stored.with_source(setup.runtime.source_types)


def _needs_and_targets(trial: Trial, made: Preparation) -> tuple[list[str], list[str]]:
    controller, is_chief = made.runtime.controller, made.runtime.node.is_chief

    def pages() -> Iterator[Rows]:
        for page in replace(made.shard, convert=None).stored():
            controller.note_progress()
            yield page

    needs, spare = controller.from_chief(trial.needs_and_targets() if is_chief else ([], []))
    if not spare:
        return needs, spare
    read = [name for name in trial.schema if name in {*needs, *spare}]
    own = trial.needed_after_all(read, spare, pages(), made.shard.dataset.row_bytes)
    needed = own.union(*controller.to_chief(own))
    spare = [name for name in spare if name not in needed]
    return [name for name in read if name not in spare], spare


def _least_lengths(setup: Setup, made: Preparation, schema: Schema) -> dict[str, int]:
    """A model that does not mask its padding was trained on it, and so must be given it."""
    controller, inputs, sample = setup.runtime.controller, setup.source.inputs, setup.source.sample
    names = [n for n in inputs.padded if n in sample and type(sample[n]) is not np.ndarray]
    if not names:
        return {}
    own = _lengths_that_matter(setup, names) if setup.runtime.node.is_chief else {}
    if not (lengths := controller.from_chief(own)):
        return {}
    if made.preprocessed:
        # It may cut the lists, or make them.
        for batch in plain_batches(made):
            lengths = {n: max(most, type_of(batch[n]).longest) for n, most in lengths.items()}
    else:
        lengths |= {name: schema[name].longest or 1 for name in lengths.keys() & schema.keys()}
    parts = controller.to_chief(lengths) or [lengths]
    return {name: max(part[name] for part in parts) for name in lengths}


def _lengths_that_matter(setup: Setup, names: list[str]) -> dict[str, int]:
    """Those in a few rows, if more padding changes the answers."""
    source = setup.source
    inputs, columns = source.inputs, tensors(source.first(_SAMPLE_ROWS) or source.sample)
    lengths = {name: int(longest_in(columns[name])) for name in names if is_ragged(columns[name])}

    def outputs(factor: int) -> Any:
        longest = {LONGEST + name: np.int64(factor * size) for name, size in lengths.items()}
        return setup.model(inputs.features(columns | longest), training=False)

    short, long = outputs(1), outputs(2)
    shapes = [[each.shape for each in keras.tree.flatten(found)] for found in (short, long)]
    return lengths if shapes[0] == shapes[1] and not are_alike(short, long) else {}

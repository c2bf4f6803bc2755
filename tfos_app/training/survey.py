"""What the stored model must know of its columns. Each worker looks through its own rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tfos_app.data.columns import Schema, take, type_of
from tfos_app.data.feed.packed import Rows
from tfos_app.data.formats.arrow import is_list
from tfos_app.models.calls import are_alike
from tfos_app.models.columns import names_in
from tfos_app.models.inputs import LONGEST
from tfos_app.models.saving.stored_inputs import StoredInputs
from tfos_app.models.tensors import tensors
from tfos_app.training.batches import chunk_rows, plain_batches
from tfos_app.training.needed_columns import Trial
from tfos_app.training.preparation import Preparation
from tfos_app.training.setup import Setup

_SEARCHED_ROWS = 1024
_TRIED_ROWS = 8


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
    used = {*needs, *spare}
    read = [name for name in trial.schema if name in used]
    own = trial.needed_after_all(
        read, spare, pages(), made.shard.dataset.row_bytes, chunk_rows(made)
    )
    needed = own.union(*controller.to_chief(own))
    spare = [name for name in spare if name not in needed]
    return [name for name in read if name not in spare], spare


def _least_lengths(setup: Setup, made: Preparation, schema: Schema) -> dict[str, int]:
    """A model that does not mask its padding was trained on it, and so must be given it."""
    controller, inputs, sample = setup.runtime.controller, setup.source.inputs, setup.source.sample
    arrow = {name: values for name, values in sample.items() if isinstance(values, pa.Array)}
    if not (names := [n for n in inputs.padded if n in arrow and is_list(arrow[n].type)]):
        return {}
    raw = {} if made.preprocessed else schema
    lengths = {name: max(1, raw[name].longest if name in raw else 0) for name in names}
    if not controller.from_chief(setup.runtime.node.is_chief and _padding_matters(setup, lengths)):
        return {}
    # It may cut the lists, or make them.
    for batch in plain_batches(made) if made.preprocessed else ():
        lengths = {name: max(most, type_of(batch[name]).longest) for name, most in lengths.items()}
    parts = controller.to_chief(lengths) or [lengths]
    return {name: max(part[name] for part in parts) for name in names}


def _padding_matters(setup: Setup, at_least: dict[str, int]) -> bool:
    """Tried on a few short lists, where it shows best. If they cannot tell, it may."""
    source = setup.source
    batch = source.first(min(_SEARCHED_ROWS, chunk_rows(source.preparation))) or source.sample
    sizes = {name: pc.list_value_length(batch[name]).to_numpy() for name in at_least}
    if not all(each.any() for each in sizes.values()):
        return True
    shortest = (np.argsort(np.where(each, each, np.inf))[:_TRIED_ROWS] for each in sizes.values())
    columns = tensors(take(batch, np.unique(np.concatenate([*shortest]))))

    def outputs(factor: int) -> Any:
        longest = {LONGEST + n: factor * np.int64(max(at_least[n], sizes[n].max())) for n in sizes}
        return setup.model(source.inputs.features(columns | longest), training=False)

    try:
        short, long = outputs(1), outputs(2)
    except (ValueError, tf.errors.InvalidArgumentError):
        return True  # they are shorter than a convolution's window
    shapes = [[each.shape for each in keras.tree.flatten(found)] for found in (short, long)]
    return shapes[0] == shapes[1] and not are_alike(short, long)

"""Building the model with its preprocessing layers fitted, by merging what each worker counts."""

import itertools
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf

from tfos_app.data.columns import Batch, require_columns
from tfos_app.errors import SpecError
from tfos_app.models import keras_internals, vocabularies
from tfos_app.models.columns import names_in
from tfos_app.models.inputs import Inputs, fitted
from tfos_app.models.keras_internals import index_lookup, layers_of
from tfos_app.models.saving import building
from tfos_app.models.tensors import as_tensor, dense, is_ragged, tensors
from tfos_app.models.vocabularies import Vocabulary
from tfos_app.training.batches import BatchSource, plain_batches
from tfos_app.training.callbacks import watches_batches
from tfos_app.training.checkpoints import program
from tfos_app.training.initial_weights import InitialWeights
from tfos_app.training.preparation import Preparation
from tfos_app.training.users_code import is_users

T = TypeVar("T")
_ROWS_PER_BATCH = 1024


class _Reached(BaseException):
    """Ends a forward pass at a layer. Not an Exception, which Keras would rewrite."""


class _Merging:
    """Merges what the nodes have counted. After a restart, the earlier result spares them that."""

    def __init__(self, rows: Preparation) -> None:
        self.runtime, self._rows = rows.runtime, rows.shard.dataset
        self._numbers = itertools.count()

    def merged(self, count: Callable[[], T], merge: Callable[[list[T]], T]) -> T:
        subject = f"adapt {next(self._numbers)} {self._rows.rows} {self._rows.key_sum}"
        if subject in self.runtime.memos:
            return cast(T, pickle.loads(self.runtime.memos[subject]))
        result = merge(self.runtime.controller.gather(count(), everyone=True))
        if self.runtime.node.is_chief:
            self.runtime.controller.remember(subject, result)
        return result


def build_adapted(
    builder: building.Builder, rows: Preparation, initial: InitialWeights | None
) -> tuple[Any, BatchSource, list[str]]:
    """The model, its batches, and digests of the vocabularies that it had as it was built.

    Every node calls this. A model whose sizes follow from its vocabularies is built twice: first
    as a draft, which only has to bring the rows to its lookup layers.
    """
    config, controller = rows.config, rows.runtime.controller
    restore_names, merging = keras_internals.name_counters(), _Merging(rows)

    def build(early: Mapping[str, Vocabulary]) -> tuple[Any, BatchSource]:
        keras.utils.set_random_seed(config.seed)
        model = builder.build(_adapting_spaces(rows, merging, initial), early)
        controller.note_progress()
        inputs = Inputs(model, config.uses, config.class_weight)
        # Batch hooks would draw from the random generators that `augment` is using.
        in_background = not (config.augment and watches_batches(config.callbacks))
        source = BatchSource(rows.for_model(inputs), inputs, in_background)
        source.check_integers()
        return model, source

    model, source = build({})
    _check_names(model, config.adapt)
    if unsized := building.unsized_lookups(model):
        early = _adapt(model, source, merging, initial, unsized)
        del model, source
        restore_names()
        model, source = build(early)
    given = program.given_vocabularies(model) if rows.runtime.node.is_chief else []
    _adapt(model, source, merging, initial, {})
    return model, source, given


def _adapting_spaces(
    rows: Preparation, merging: _Merging, initial: InitialWeights | None
) -> Callable[[Any], None]:
    """What fits a `FeatureSpace`'s vocabularies and bins, each on the column of its feature."""
    which, uses = rows.config.adapt, rows.config.uses
    stored = initial.spaces() if initial else None

    def batches(column: str, dtype: str) -> Iterator[Any]:
        for batch in plain_batches(rows, _ROWS_PER_BATCH, column):
            values = as_tensor(batch[column])
            yield tf.cast(values if values.shape.rank > 1 else values[:, None], dtype)

    def fit_space(space: Any) -> None:
        columns = uses.x if isinstance(uses.x, Mapping) else {n: n for n in names_in("x", uses.x)}
        is_lacking = any(map(vocabularies.is_lacking, space.preprocessors.values()))
        found = next(stored) if stored and is_lacking else [None] * len(space.features)
        if len(found) != len(space.features):
            raise SpecError("the FeatureSpace of initial_weights has other features than this one")
        for (name, feature), earlier in zip(space.features.items(), found, strict=True):
            if not which or "bins" in (earlier or {}):
                vocabularies.give(space.preprocessors[name], earlier)
            if vocabularies.is_lacking(layer := space.preprocessors[name]):
                if not which:
                    raise SpecError(f"the FeatureSpace has not seen {name!r}. Pass adapt=True.")
                require_columns([name], list(columns), "x")
                _fit(layer, batches(columns[name], feature.dtype), earlier, merging)

    return fit_space


def _adapt(
    model: Any,
    source: BatchSource,
    merging: _Merging,
    initial: InitialWeights | None,
    unsized: Mapping[str, Any],
) -> dict[str, Vocabulary]:
    """Layers go in the forward pass's order, as one may feed another.

    In a draft it stops once the `unsized` ones are done, and returns their vocabularies.
    """
    rows, earlier = source.preparation, initial.vocabularies_for(model) if initial else {}
    pending = _chosen(model, rows.config.adapt)
    # Bins cannot grow.
    pending = [layer for layer in pending if "bins" not in earlier.get(id(layer), ())]
    for layer in (each for each in vocabularies.lacking(model) if each not in pending):
        if id(layer) not in earlier:
            raise SpecError(
                f"the layer {layer.name!r} has no vocabulary or bins. Pass adapt=True, or set them."
            )
        vocabularies.give(layer, earlier[id(layer)])

    def reach(batch: Batch) -> tuple[Any, Any]:
        columns = tensors(source.joining(batch))
        done = [layer for layer in unsized.values() if not vocabularies.is_lacking(layer)]
        with keras_internals.calling(done, _at_stand_in_size):
            layer, given = _first_reached(model, pending, source.inputs.features(columns))
        return layer, _without_padding(given, columns.values())

    while pending and (not unsized or any(index_lookup(n) in unsized.values() for n in pending)):
        layer = reach(rows.plain_sample)[0]
        batches = _from_own_column(layer, model, source) or (
            reach(batch)[1] for batch in plain_batches(rows, _ROWS_PER_BATCH)
        )
        _fit(layer, batches, earlier.get(id(layer)), merging)
        pending.remove(layer)
        if vocabularies.is_lacking(layer):
            raise SpecError(f"the layer {layer.name!r} found no token in the training data")
    return {n: found for n, layer in unsized.items() if (found := vocabularies.of(layer))}


def _from_own_column(layer: Any, model: Any, source: BatchSource) -> Iterator[Any] | None:
    """What a layer is given, if it reads an Input.

    A table's model has such a layer for each column, and each pass would else convert them all.
    """
    graph, inputs = keras_internals.graph_of(model), source.inputs
    if graph is None or inputs.joined[0] or is_users(type(model).call):
        return None
    calls = (node for node in keras_internals.calls_in(graph) if node.operation is layer)
    read = [id(tensor) for node in calls for tensor in node.input_tensors]
    found = [(name, wanted) for name, wanted in inputs.destinations() if [id(wanted)] == read]
    if len(found) != 1:
        return None
    ((name, wanted),) = found
    (x,) = fitted({name: as_tensor(source.preparation.plain_sample[name])}, found)
    if len(x.shape) != len(wanted.shape):
        return None  # the model adds or drops an axis

    def given(batch: Batch) -> Any:
        (x,) = fitted({name: (column := as_tensor(batch[name]))}, found)
        return _without_padding(_first_reached(layer, [layer], x)[1], [column])

    return map(given, plain_batches(source.preparation, _ROWS_PER_BATCH, name))


def _at_stand_in_size(lookup: Any) -> Callable[..., Any]:
    """The layers that follow it in a draft take no more than that."""
    call = lookup.call

    def narrowed(*args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        if lookup.output_mode == "int":
            return outputs * 0
        return (
            outputs if lookup.pad_to_max_tokens else dense(outputs)[..., : building.STAND_IN_SIZE]
        )

    return narrowed


def _without_padding(given: Any, columns: Iterable[Any]) -> Any:
    """How much of it there is depends on the batches, so it must not be counted."""
    for lists in filter(is_ragged, columns):
        is_alike = not is_ragged(given) and (lists.dtype == tf.string) == (given.dtype == tf.string)
        if is_alike and np.array_equal(given, dense(tf.cast(lists, given.dtype))):
            return tf.cast(lists, given.dtype)
    return given


def _adaptable(model: Any) -> list[Any]:
    normalizers = layers_of(model, keras.layers.Normalization)
    return vocabularies.lacking(model) + [each for each in normalizers if each.input_mean is None]


def _check_names(model: Any, which: bool | Sequence[str]) -> None:
    names = [layer.name for layer in _adaptable(model)]
    if unknown := [
        name for name in (() if isinstance(which, bool) else which) if name not in names
    ]:
        raise SpecError(f"adapt names {unknown}, and the layers that can be adapted are {names}")


def _chosen(model: Any, which: bool | Sequence[str]) -> list[Any]:
    layers = _adaptable(model) if which else []
    return [layer for layer in layers if isinstance(which, bool) or layer.name in which]


def _first_reached(model: Any, layers: Sequence[Any], x: Any) -> tuple[Any, Any]:
    def stop_at(layer: Any) -> Callable[..., None]:
        def call(inputs: Any, *_: Any, **__: Any) -> None:
            if not tf.executing_eagerly():
                # Keras tries to build a subclassed model in a graph, and goes on if that fails.
                raise ValueError(f"{layer.name} is not adapted yet")
            raise _Reached(layer, inputs)

        return call

    try:
        with keras_internals.calling(layers, stop_at):
            model(x)
    except _Reached as reached:
        return reached.args[0], reached.args[1]
    raise SpecError(f"the model's forward pass does not reach {layers[0].name!r}, to adapt it")


def _fit(layer: Any, batches: Iterator[Any], earlier: Vocabulary | None, merging: _Merging) -> None:
    runtime = merging.runtime
    fit = _fit_bins if isinstance(layer, keras.layers.Discretization) else _fit_vocabulary
    fit = _fit_moments if isinstance(layer, keras.layers.Normalization) else fit
    fit(layer, batches, merging)
    layer.finalize_state()
    if earlier and (left_out := vocabularies.grow(layer, earlier)) and runtime.node.is_chief:
        runtime.controller.warn(
            f"{left_out} new tokens stay unknown, as {layer.name!r} has reached its max_tokens."
        )


def _fit_moments(layer: Any, batches: Iterator[Any], merging: _Merging) -> None:
    def moments(batch: Any) -> tuple[int, Any, Any]:
        values, axes = np.asarray(_flat(batch), np.float64), keras_internals.reduced_axes(layer)
        if not values.size:
            return 0, 0.0, 0.0
        mean = values.mean(axes)
        return values.size // mean.size, mean, values.var(axes)

    _, mean, variance = merging.merged(lambda: _pooled(map(moments, batches)), _pooled)
    layer.adapt_mean.assign(mean)
    layer.adapt_variance.assign(variance)


def _flat(batch: Any) -> Any:
    """Lists as rows of one item each."""
    return batch.values[:, None] if is_ragged(batch) else batch


def _pooled(parts: Iterable[tuple[int, Any, Any]]) -> tuple[int, Any, Any]:
    count, mean, variance = 0, 0.0, 0.0
    for part_count, part_mean, part_variance in parts:
        if part_count:
            count += part_count
            weight, gap = part_count / count, part_mean - mean
            variance = (1 - weight) * (variance + weight * gap**2) + weight * part_variance
            mean = mean + weight * gap
    return count, mean, variance


def _fit_bins(layer: Any, batches: Iterator[Any], merging: _Merging) -> None:
    def count() -> Any:
        for batch in batches:
            layer.update_state(_flat(batch))
        return layer.summary

    def merge(one: Any, other: Any) -> Any:
        return keras_internals.merge_bin_summaries(one, other, layer.epsilon)

    layer.summary = merging.merged(count, lambda parts: reduce(merge, filter(np.size, parts)))


def _fit_vocabulary(layer: Any, batches: Iterator[Any], merging: _Merging) -> None:
    lookup = index_lookup(layer)
    keras_internals.allow_another_size(layer)
    is_idf = lookup.output_mode == "tf_idf"
    tables = [lookup.token_counts, *([lookup.token_document_counts] if is_idf else [])]

    def count() -> tuple[list[Counter[Any]], int]:
        for batch in batches:
            layer.update_state(batch)
        return [*map(_counts_in, tables)], int(lookup.num_documents.numpy()) if is_idf else 0

    totals, documents = merging.merged(count, _added_up)
    for table, total in zip(tables, totals, strict=True):
        table.insert(
            tf.constant([*total], table.key_dtype), tf.constant([*total.values()], tf.int64)
        )
    if is_idf:
        lookup.num_documents.assign(documents)


def _counts_in(table: Any) -> Counter[Any]:
    tokens, counts = (part.numpy().tolist() for part in table.export())
    return Counter(dict(zip(tokens, counts, strict=True)))


def _added_up(parts: Sequence[tuple[list[Counter[Any]], int]]) -> tuple[list[Counter[Any]], int]:
    totals = [Counter[Any]() for _ in parts[0][0]]
    for counted, _ in parts:
        for total, own in zip(totals, counted, strict=True):
            total.update(own)
    return totals, sum(documents for _, documents in parts)

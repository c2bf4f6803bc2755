"""Moving the rows of a weight to where their tokens are in a changed vocabulary.

The weights that follow a lookup are found by having it emit chosen tokens, and watching what each
`Embedding` and `Dense` then gets. That works in any kind of model, and through `CategoryEncoding`
and `Concatenate`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_app.data.columns import Array
from tfos_app.errors import SpecError
from tfos_app.models import keras_internals
from tfos_app.models.calls import are_alike
from tfos_app.models.keras_internals import index_lookup, layers_of
from tfos_app.models.tensors import dense

_READERS = (keras.layers.Embedding, keras.layers.Dense)


@dataclass(frozen=True)
class Change:
    layer: Any
    before: Sequence[Any]
    now: Sequence[Any]

    @property
    def keeps_ids(self) -> bool:
        return list(self.now[: len(self.before)]) == list(self.before)

    @property
    def sources(self) -> Array:
        """For each token, its earlier id, or -1."""
        ids = {word: n for n, word in reversed([*enumerate(self.before)])}
        # Several ids may stand for unknown tokens.
        stays = [a == b for a, b in zip(self.before, self.now, strict=False)]
        return np.array(
            [n if stays[n : n + 1] == [True] else ids.get(w, -1) for n, w in enumerate(self.now)]
        )

    @property
    def growth(self) -> int:
        return 0 if index_lookup(self.layer).pad_to_max_tokens else len(self.now) - len(self.before)


Spans = dict[int, Change]
"""By the row of a weight at which a vocabulary starts."""


def spans_by_weight(model: Any, x: Any, changes: Sequence[Change]) -> dict[int, Spans]:
    """By the id of each weight that has rows for tokens. `x` is any batch of inputs."""
    found: dict[int, Spans] = defaultdict(dict)
    for change in changes:
        first = len(change.now) - len(change.layer.get_vocabulary(include_special_tokens=False))
        tokens = sorted(
            {*np.linspace(min(first, len(change.now) - 2), len(change.now) - 1, 3, dtype=int)}
        )
        runs = [_watch(model, x, change, token)[0] for token in tokens]
        followers, is_explained = [], True
        for calls in zip(*runs, strict=True):
            reader, given = calls[0][0], [values for _, values in calls]
            if offsets := _offsets(reader, given, tokens):
                found[id(reader.weights[0])] |= dict.fromkeys(offsets, change)
                followers.append(reader)
                is_explained &= _changes_only(reader, given, np.add.outer(offsets, tokens).ravel())
        if not change.keeps_ids:
            one, other = (
                _watch(model, x, change, t, followers)[1] for t in (tokens[0], tokens[-1])
            )
            if not (followers and is_explained and are_alike(one, other)):
                raise SpecError(
                    f"the tokens of {change.layer.name!r} have other ids than in initial_weights, "
                    "and fit cannot tell which weights follow them. Keep the earlier tokens first "
                    "and in their order, or feed the layer straight to an Embedding or a Dense."
                )
    return found


def moved(before: Array, fresh: Array, spans: Spans) -> Array | None:
    """`fresh`, with each row that `before` has too. None if the two do not fit."""
    growths = [change.growth for change in spans.values()]
    total, is_whole = len(fresh) - len(before), list(spans) == [0]
    if before.shape[1:] != fresh.shape[1:] or not (total in (0, sum(growths)) or is_whole):
        return None
    sources, shift = np.arange(len(fresh)), 0
    for offset, change in sorted(spans.items(), key=lambda item: item[0]):
        own, end = change.sources, offset + len(change.now)
        if end > len(fresh):
            raise SpecError(
                f"{change.layer.name!r} now has {len(own)} tokens, and their embedding "
                f"{len(fresh)} rows. Size it with vocabulary_size(), or give the layer max_tokens."
            )
        growth = change.growth if total == sum(growths) else total
        sources[offset:end] = np.where(own < 0, -1, own + offset - shift)
        sources[end:] -= growth
        shift += growth
    result, is_kept = fresh.copy(), (sources >= 0) & (sources < len(before))
    result[is_kept] = before[sources[is_kept]]
    return result


def _watch(
    model: Any, x: Any, change: Change, token: int, muted: Sequence[Any] = ()
) -> tuple[list[tuple[Any, Array]], Any]:
    """What each reader got, in the order of the calls, and the model's outputs."""
    calls: list[tuple[Any, Array]] = []

    def emitting(lookup: Any) -> Callable[..., Any]:
        call = lookup.call

        def emit(*args: Any, **kwargs: Any) -> Any:
            own = call(*args, **kwargs)
            if lookup.output_mode == "int":
                return own * 0 + token
            return dense(own) * 0 + tf.one_hot(token, own.shape[-1], dtype=own.dtype)

        return emit

    def noting(reader: Any) -> Callable[..., Any]:
        call = reader.call

        def note(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            calls.append((reader, np.asarray(dense(inputs))))
            if isinstance(reader, keras.layers.Embedding):
                inputs = tf.minimum(inputs, reader.input_dim - 1)
            outputs = call(inputs, *args, **kwargs)
            return outputs * 0 + 1 if any(reader is each for each in muted) else outputs

        return note

    with (
        keras_internals.calling([index_lookup(change.layer)], emitting),
        keras_internals.calling(layers_of(model, _READERS), noting),
    ):
        outputs = model(x, training=False)
    return calls, [outputs, [given for reader, given in calls if reader not in muted]]


def _offsets(reader: Any, given: Sequence[Array], tokens: Sequence[int]) -> list[int]:
    if isinstance(reader, keras.layers.Embedding):
        changed = given[0] != given[-1]
        follows = all((ids[changed] == t).all() for ids, t in zip(given, tokens, strict=True))
        return [0] if changed.any() and follows else []
    rows = np.array([values.reshape(-1, values.shape[-1])[0] for values in given])
    expected = np.eye(len(tokens))
    starts = np.flatnonzero((rows[0] != 0) & (rows[-1] == 0)) - tokens[0]
    return [
        int(start)
        for start in starts[(starts >= 0) & (starts + tokens[-1] < rows.shape[1])]
        if np.array_equal(block := rows[:, start + np.array(tokens)], expected * block[0, 0])
    ]


def _changes_only(reader: Any, given: Sequence[Array], places: Array) -> bool:
    """A cross of the tokens, say, would change other inputs of a Dense too."""
    if isinstance(reader, keras.layers.Embedding):
        return True
    return np.array_equal(np.delete(given[0], places, -1), np.delete(given[-1], places, -1))

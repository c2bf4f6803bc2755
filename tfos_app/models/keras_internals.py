"""The private parts of Keras that training uses, and the one way to patch a library for a while.

A release that lacks one of these parts fails here, by its name. A patch that a release passes by
would train to other weights with no sign of it, so its user checks it with `require_effect`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial, wraps
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state, masking, stateless_scope, symbolic_scope
from keras.src.layers.preprocessing import discretization
from keras.src.layers.preprocessing.index_lookup import IndexLookup
from keras.src.losses import loss
from keras.src.random.seed_generator import global_seed_generator
from keras.src.saving import saving_lib
from keras.src.trainers import trainer

from tfos_app.errors import SpecError

LOSSES = loss
"""The module whose `reduce_weighted_values` every Keras loss calls."""
merge_bin_summaries = discretization.merge_summaries
supports_xla = trainer.model_supports_jit

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """`owner` is a module, a class or an instance. Keras tracks nothing that is set this way."""
    require_attributes(owner, name)
    before = vars(owner).get(name, _ABSENT)
    put = partial(setattr, owner) if isinstance(owner, type) else vars(owner).__setitem__
    drop = partial(delattr, owner) if isinstance(owner, type) else vars(owner).__delitem__
    put(name, replacement)
    try:
        yield
    finally:
        drop(name) if before is _ABSENT else put(name, before)


def hook(kind: Any, name: str, method: Callable[..., Any]) -> None:
    """For good. `method` gets the original one, and then its arguments."""
    require_attributes(kind, name)
    original = getattr(kind, name)
    hooked = wraps(original)(lambda *args, **kwargs: method(original, *args, **kwargs))
    setattr(kind, name, tf.autograph.experimental.do_not_convert(hooked))


def require_attributes(owner: Any, *names: str) -> None:
    for name in names:
        title = getattr(owner, "__name__", type(owner).__name__)
        require_effect(hasattr(owner, name), f"{title}.{name}")


def require_effect(has_effect: bool, part: str) -> None:
    if not has_effect:
        raise SpecError(
            f"tfos-app relies on {part}, which works in another way in Keras {keras.__version__} "
            f"with TensorFlow {tf.__version__}. Install the releases that tfos-app requires "
            "(`pip check` names them), or upgrade tfos-app."
        )


def compile_arguments(model: Any) -> dict[str, Any]:
    return dict(model._compile_config.config) if model.compiled else {}


def layers_of(model: Any, kind: Any = keras.Layer) -> list[Any]:
    """The model itself and then all its layers, at any depth, in a fixed order."""
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def graph_of(model: Any) -> Any:
    """The Functional model that it is or holds. None for a subclassed one."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) else None


def calls_in(graph: Any) -> list[Any]:
    """A Functional model's nodes, in the order in which it runs them."""
    by_depth = sorted(graph._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if not node.is_input]


def readers_of_input(tensor: Any) -> list[Any]:
    return [node.operation for node in tensor._keras_history.operation._outbound_nodes]


def output_loss_trackers(model: Any) -> Sequence[Any]:
    return model._compile_loss.metrics if model._compile_loss else []


def own_statistics(layer: Any) -> Sequence[Any]:
    """Its variables that have no gradient, without those of the layers inside it."""
    return list(layer._non_trainable_variables)


def own_weights(layer: Any) -> Sequence[Any]:
    """Without those of the layers inside it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def backend_variable(variable: Any) -> Any:
    """None until Keras has made it."""
    return variable._value


def set_backend_variable(variable: Any, backend: Any) -> None:
    variable._value = backend


def is_inferring_shapes() -> bool:
    return bool(stateless_scope.in_stateless_scope() or symbolic_scope.in_symbolic_scope())


def config_of(value: Any) -> dict[str, Any]:
    """Before 3.16, Keras leaves some arguments out of a loss's config, such as Huber's `delta`."""
    return {**getattr(value, "_fn_kwargs", {}), **value.get_config()}


def plain_table(layer: Any) -> Any:
    """An Embedding's variable. None before it is built, or if it is adapted or quantized."""
    is_plain = not layer.lora_enabled and not layer.quantization_mode
    return getattr(layer, "_embeddings", None) if is_plain else None


def slot_of(optimizer: Any, variable: Any, attribute: str) -> Any:
    require_attributes(optimizer, attribute, "_get_variable_index")
    return getattr(optimizer, attribute)[optimizer._get_variable_index(variable)]


def has_schedule(optimizer: Any) -> bool:
    require_attributes(optimizer, "_learning_rate")
    return isinstance(optimizer._learning_rate, keras.optimizers.schedules.LearningRateSchedule)


def weight_decay(optimizer: Any, variable: Any) -> float:
    applies = optimizer.weight_decay and optimizer._use_weight_decay(variable)
    return float(optimizer.weight_decay) if applies else 0.0


@contextlib.contextmanager
def saving_through_the_disk() -> Iterator[None]:
    """Keras would copy each array, and put their file together in memory if the host has enough."""
    write = saving_lib.H5IOStore.__setitem__

    def write_uncopied(store: Any, key: str, value: Any) -> None:
        is_mapped = isinstance(value, np.ndarray) and isinstance(value.base, np.memmap)
        write(store, key, _Uncopied(value) if is_mapped else value)

    with (
        patched(saving_lib, "is_memory_sufficient", lambda model: False),
        patched(saving_lib.H5IOStore, "__setitem__", write_uncopied),
    ):
        yield


class _Uncopied:
    def __init__(self, values: Any) -> None:
        self._values = values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._values


def reading_weights_as(change: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    read = saving_lib.H5IOStore.__getitem__
    return patched(saving_lib.H5IOStore, "__getitem__", lambda *key: change(read(*key)))


def seed_generators(model: Any) -> list[Any]:
    own = [generator for layer in layers_of(model) for generator in layer._seed_generators]
    return [*own, global_seed_generator()]


def index_lookup(layer: Any) -> Any:
    """The layer that holds the vocabulary: a TextVectorization has one inside."""
    return layer._lookup_layer if isinstance(layer, keras.layers.TextVectorization) else layer


def has_tokens(layer: Any) -> bool:
    with tf.init_scope():
        return bool(index_lookup(layer).lookup_table.size())


def allow_another_size(layer: Any) -> None:
    """Keras refuses to change the size of a vocabulary that gives the width of the output."""
    require_attributes(index_lookup(layer), "_frozen_vocab_size")
    index_lookup(layer)._frozen_vocab_size = None


@contextlib.contextmanager
def watching_lookups(made: Callable[[Any], None], size_for: Callable[[Any], int]) -> Iterator[None]:
    """`size_for` answers when the size of a vocabulary is needed, and the layer has none yet."""
    create, size, shape = (
        getattr(IndexLookup, name)
        for name in ("__init__", "vocabulary_size", "compute_output_shape")
    )

    @wraps(create)
    def create_and_note(layer: Any, *args: Any, **kwargs: Any) -> None:
        create(layer, *args, **kwargs)
        made(layer)

    def any_shape(layer: Any, input_shape: Any) -> Any:
        if layer.output_mode != "int" and not (layer.pad_to_max_tokens or has_tokens(layer)):
            layer._frozen_vocab_size = size_for(layer)
        return shape(layer, input_shape)

    with (
        patched(IndexLookup, "__init__", create_and_note),
        patched(IndexLookup, "vocabulary_size", lambda s: (size if has_tokens(s) else size_for)(s)),
        patched(IndexLookup, "compute_output_shape", any_shape),
    ):
        yield


def store_in_config(layer: Any, words: Sequence[Any], idf: Sequence[float] | None) -> Any:
    """Inside, Keras saves the vocabulary as JSON, and not in a file with a token on each line."""
    stack = contextlib.ExitStack()
    stack.enter_context(patched(index_lookup(layer), "input_vocabulary", list(words)))
    stack.enter_context(patched(index_lookup(layer), "input_idf_weights", idf))
    return stack


def name_counters() -> Callable[[], None]:
    """Returns what puts back the counters behind names such as "dense_2"."""
    counters = copy(global_state.get_global_attribute("object_name_uids"))
    return lambda: global_state.set_global_attribute("object_name_uids", counters)


@contextlib.contextmanager
def noting_assignments(*kinds: type) -> Iterator[dict[int, Any]]:
    """Yields, by the id of each variable, the value that it was not given. Any shape passes.

    `kinds` are the subclasses with an `assign` of their own.
    """
    noted: dict[int, Any] = {}

    def note(variable: Any, value: Any) -> None:
        noted[id(variable)] = np.asanyarray(value)

    with contextlib.ExitStack() as stack:
        for kind in (keras.Variable, *kinds):
            stack.enter_context(patched(kind, "assign", note))
        yield noted


def reduced_axes(layer: Any) -> Any:
    is_batch = isinstance(layer, keras.layers.BatchNormalization)
    return layer._reduction_axes if is_batch else layer._reduce_axis


def compiled_metrics(model: Any) -> Any:
    return model._compile_metrics if model.compiled else None


def is_keras_own(step: Any) -> bool:
    return getattr(step, "__func__", None) in (keras.Model.train_step, keras.Model.test_step)


def with_notes_of(source: Any, result: Any, transform: Callable[[Any], Any]) -> Any:
    """Gives `result` the mask and the logits that Keras has noted on `source`, transformed."""
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(result, transform(mask))
    if hasattr(source, "_keras_logits"):
        result._keras_logits = transform(source._keras_logits)
    return result


def adapting_feature_spaces(fit: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Has `fit` adapt a FeatureSpace at the moment when Keras would refuse to use it."""

    def adapt_if_needed(space: Any) -> None:
        if not space._is_adapted:
            fit(space)
            space._is_adapted = True

    return patched(keras.utils.FeatureSpace, "_check_if_adapted", adapt_if_needed)


def rate_schedule(optimizer: Any) -> Any:
    """The schedule, function or variable that was given as its learning rate."""
    return getattr(optimizer, "inner_optimizer", optimizer)._learning_rate


def built_for(optimizer: Any) -> Sequence[Any]:
    return list(optimizer._trainable_variables)


def run_hooks_in_turn(callbacks: Any) -> None:
    """Keras would run those of an "async safe" list on another thread, during later steps."""
    require_attributes(callbacks, "_async_train", "_async_test")
    callbacks._async_train = callbacks._async_test = False


@contextlib.contextmanager
def calling(layers: Sequence[Any], call_of: Callable[[Any], Any]) -> Iterator[None]:
    """Gives each layer `call_of(layer)` as its `call`."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            call = tf.autograph.experimental.do_not_convert(call_of(layer))
            stack.enter_context(patched(layer, "call", call))
        yield


def without_default_signatures() -> contextlib.AbstractContextManager[Any]:
    """A SavedModel would trace each model once more, on dense tensors whatever it takes."""
    return patched(keras.Layer, "_default_save_signature", None)

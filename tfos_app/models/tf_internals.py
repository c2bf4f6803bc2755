"""Every use of a private part of TensorFlow. A release that lacks one fails here, by its name."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config, op_callbacks
from tensorflow.python.ops import (
    control_flow_util,
    control_flow_util_v2,
    gen_stateless_random_ops_v2,
    resource_variable_ops,
)

from tfos_app.models.keras_internals import patched

STATELESS_DRAWS = gen_stateless_random_ops_v2


def has_started() -> bool:
    """Whether this process has chosen its devices and threads, which it does only once."""
    return bool(context.context()._initialized)


def is_deterministic() -> bool:
    return bool(config.is_op_determinism_enabled())


def is_under_xla() -> bool:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    return graph is not None and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def unfilled_variable(shape: Sequence[int], trainable: bool, name: str) -> Any:
    with tf.init_scope():
        return resource_variable_ops.UninitializedVariable(
            trainable=trainable, name=name, shape=tf.TensorShape(shape), dtype=tf.float32
        )


def store(variable: Any, values: Any) -> None:
    """At once, and in any shape."""
    with tf.init_scope():
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=values)


def note_use(variable: Any) -> Any:
    """For one whose handle is used directly, so that the trace lists it among its variables."""
    resource_variable_ops.variable_accessed(variable)
    return variable


def with_autograph(step: Callable[[Any], Any]) -> Any:
    """Python control flow on tensors works in a user's step, as it does under Keras."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(step, autograph.control_status_ctx(), user_requested=True)


def keeping_loops_whole() -> contextlib.AbstractContextManager[None]:
    """Tracing under the single-threaded executor does it too, but then no other runs the graph."""
    return patched(control_flow_util_v2, "_DISABLE_LOWER_USING_SWITCH_MERGE", True)


@contextlib.contextmanager
def replacing(output_of: Callable[[str, Sequence[Any], Any], Any]) -> Iterator[None]:
    """In a trace, `output_of(type, inputs, output)` may give another tensor for an operation's."""

    def callback(kind: Any, inputs: Any, _: Any, outputs: Any, graph: Any = None, **__: Any) -> Any:
        if graph is None or len(outputs) != 1:
            return None
        other = output_of(tf.compat.as_str(kind), inputs, outputs[0])
        return None if other is None else [other]

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def nodes_in(graph: Any) -> list[Any]:
    """With those of its calls, branches and loops."""
    whole = graph.as_graph_def()
    return [*whole.node, *(node for inner in whole.library.function for node in inner.node_def)]


def called_graphs(op: Any) -> Iterator[Any]:
    """The bodies of a call, a branch or a loop."""
    for attribute in op.node_def.attr.values():
        for name in filter(None, [each.name for each in (attribute.func, *attribute.list.func)]):
            yield op.graph._get_function(name).graph


def known_keys_of(table: Any) -> Any:
    """The hash table inside a `StaticVocabularyTable`. None if it has only buckets."""
    return table._table

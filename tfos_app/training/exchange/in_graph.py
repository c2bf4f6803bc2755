"""Putting an exchange in a graph, such that all workers run theirs in the order of the program."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tensorflow as tf

from tfos_app.training.step.timing import waiting


def in_turn(exchange: Callable[[], Any]) -> Any:
    """TensorFlow orders a branch, a loop or a call only by the variables that it uses.

    Without one in common, an exchange inside it could overtake another on only some workers.
    """
    with tf.control_dependencies([_touch()]):
        result = exchange()
    with tf.control_dependencies(tf.nest.flatten(result)):
        _touch()
    return result


def in_python(function: Callable[..., Any], inputs: Sequence[Any], dtypes: Any) -> Any:
    """`tf.numpy_function`, in turn, and counted as waiting for peers."""
    return in_turn(lambda: tf.numpy_function(waiting(function), inputs, dtypes, stateful=True))


def _touch() -> Any:
    with tf.device("CPU:0"):
        return token().assign(0, read_value=False)


@cache
def token() -> Any:
    """Best made before any trace, since TensorFlow repeats one that has made a variable."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.Variable(0, dtype=tf.int64, trainable=False)

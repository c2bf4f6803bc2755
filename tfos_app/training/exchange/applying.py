"""Applying a summed gradient: in the native kernel where that has the rule, and else by Keras.

The kernel passes over a weight and its slots once, in place. Keras's graph passes a dozen times,
and a compiled one costs a small model a quarter of its step.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import keras
import tensorflow as tf

from tfos_app.models.embeddings import loops
from tfos_app.models.embeddings.rules import NoRule, Rule, rule_of
from tfos_app.models.keras_internals import backend_variable, built_for, has_schedule, slot_of
from tfos_app.models.tf_internals import is_under_xla, note_use
from tfos_app.training.exchange import kernel
from tfos_app.training.step.updates import Packed, Update, compiled, size_of


def applier(update: Update, xla: bool) -> Callable[[Packed], None]:
    """The graph code that applies packed gradients, and counts the step."""
    optimizer = update.optimizer
    known = {id(variable) for variable in built_for(optimizer)}  # Keras refuses any other
    rules = {id(v): rule for v in update.dense if id(v) in known and (rule := _rule(optimizer, v))}
    rest = update.restricted(lambda variable: id(variable) not in rules)
    by_keras = compiled(rest.apply) if xla and rest.variables else rest.apply
    if not rules:
        return by_keras

    def rate() -> Any:
        return tf.reshape(tf.cast(optimizer.learning_rate, tf.float32), [])

    # A schedule may branch, which would cost the step its executor of one thread.
    rate_now = compiled(rate) if xla and has_schedule(optimizer) else rate

    def apply(packed: Packed) -> None:
        if is_under_xla():  # in a function of the user's
            update.apply(packed)
            return
        step = rate_now(), tf.cast(optimizer.iterations, tf.int64)
        for flat, bucket in zip(packed, update.buckets, strict=False):
            offset = 0
            for variable in bucket:
                if rule := rules.get(id(variable)):
                    slots = [slot_of(optimizer, variable, name) for name in rule.slots]
                    _update(rule, [variable, *slots], tf.cast(flat, tf.float32), offset, step)
                offset += size_of(variable)
        by_keras(rest.pack(update.unpack(packed)) if rest.variables else [])

    return apply


def _rule(optimizer: Any, variable: Any) -> Rule | None:
    is_plain = isinstance(variable, keras.Variable) and variable.dtype == "float32"
    if not is_plain or variable.constraint or variable.overwrite_with_gradient:
        return None
    try:
        kernel.load()
        return None if tf.config.get_visible_devices("GPU") else rule_of(optimizer, variable)
    except (NoRule, OSError):
        return None


def _update(rule: Rule, parts: list[Any], bucket: Any, offset: int, step: tuple[Any, Any]) -> None:
    plan = _plan(rule, offset, size_of(parts[0]))
    address = tf.constant(ctypes.addressof(plan), tf.int64)
    handles = [note_use(backend_variable(part)).handle for part in parts]
    count = {"N": tf.compat.v1.AttrValue(i=len(handles))}
    graph = tf.compat.v1.get_default_graph()
    graph.create_op(kernel.UPDATE, [bucket, address, *step, *handles], attrs=count)


@cache
def _plan(rule: Rule, offset: int, count: int) -> kernel.Update:
    """Cached, as it must live as long as any graph that has its address."""
    function = ctypes.cast(loops.load().tfos_update_dense, ctypes.c_void_p)
    threads = int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 1)
    return kernel.Update(function, ctypes.pointer(rule.for_loops()), offset, count, threads)

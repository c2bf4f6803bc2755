"""Loads the compiled `kernel.c`, and puts its operations in a graph."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfos_app.models.embeddings import loops
from tfos_app.system.native import library_path
from tfos_app.training.exchange.in_graph import in_turn

SOURCE = Path(__file__).with_name("kernel.c")
SUM, GATHER, UPDATE = "TfosSum", "TfosGather", "TfosUpdate"

_FIND = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


class Group(ctypes.Structure):
    _fields_ = (
        ("headers", ctypes.c_void_p),
        ("rank", ctypes.c_int64),
        ("workers", ctypes.c_int64),
        ("waited_s", ctypes.c_double),
        ("is_interrupted", ctypes.c_int64),
    )


class Update(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("rule", ctypes.POINTER(loops.Rule)),
        *((name, ctypes.c_int64) for name in ("offset", "count", "threads")),
    )


@cache
def load() -> Any:
    """Raises OSError where it cannot run."""
    library = ctypes.CDLL(str(library_path(SOURCE)))
    framework = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))

    def find(name: bytes) -> int | None:
        return ctypes.cast(getattr(framework, name.decode(), 0), ctypes.c_void_p).value

    library.tfos_register.restype = ctypes.c_char_p
    if problem := library.tfos_register(_FIND(find)):
        raise OSError(f"TensorFlow {tf.__version__} does not take it: {problem.decode()}")
    library.tfos_region_bytes.argtypes = [ctypes.c_int64]
    library.tfos_region_bytes.restype = ctypes.c_int64
    library.tfos_barrier.restype = None
    for name in (SUM, GATHER, UPDATE):
        tf.no_gradient(name)
    return library


def operation(name: str, values: Any, group: Group) -> Any:
    """`group` must live as long as the graph."""
    with tf.device("CPU:0"):
        inputs = [tf.convert_to_tensor(values), tf.constant(ctypes.addressof(group), tf.int64)]
        return in_turn(lambda: tf.compat.v1.get_default_graph().create_op(name, inputs).outputs[0])

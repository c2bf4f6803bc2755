"""A worker's calls of a ps's graph functions, or of an owner's methods, over a link."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfos_app.cluster.node.client import PeerLost, describe
from tfos_app.cluster.node.runtime import Runtime
from tfos_app.data.columns import Array
from tfos_app.models.tensors import as_tensor
from tfos_app.training.exchange.in_graph import in_python
from tfos_app.training.exchange.links import Link, Transfer, complete, listening

_LARGE_BYTES = 1 << 15


class MethodCall(NamedTuple):
    """Of Python code, whose arguments and result are pickled."""

    name: str
    arguments: tuple[Any, ...]
    is_answered: bool


class Server:
    def __init__(self, methods: Callable[..., Any] | None = None) -> None:
        """`methods` gets the caller's rank, and then a method's name and arguments."""
        self._functions: dict[str, Any] = {}
        self._methods = methods

    def register(self, name: str, function: Callable[..., Any], specs: Sequence[Any] = ()) -> Any:
        """`function` takes tensors like `specs` and returns a list. Returns its trace."""
        self._functions[name] = tf.function(function, autograph=False).get_concrete_function(*specs)
        return self._functions[name]

    def listening(self, runtime: Runtime) -> contextlib.AbstractContextManager[None]:
        return listening(runtime, partial(reporting, runtime, self.answer))

    def answer(self, link: Link) -> None:
        """Until that worker has gone, which the controller sees for itself."""
        with contextlib.suppress(PeerLost):
            while True:
                self._answer_one(link, *complete(link.receiving_message())[0])

    def _answer_one(self, link: Link, call: str | bytes, arrays: list[Array]) -> None:
        if isinstance(call, str):
            results = [*map(np.asarray, self._functions[call](*map(as_tensor, arrays)))]
            complete(link.sending_message("", results))
            return
        assert self._methods
        method: MethodCall = pickle.loads(call, buffers=arrays)
        result = self._methods(link.peer.rank, method.name, *method.arguments)
        if method.is_answered:
            complete(sending_object(link, result))


def sending_object(link: Link, value: Any) -> Transfer:
    """Its large arrays go as they lie in memory."""
    large: list[Array] = []

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes > _LARGE_BYTES:
            large.append(np.frombuffer(buffer.raw(), np.uint8))
        return buffer.raw().nbytes <= _LARGE_BYTES

    return link.sending_message(pickle.dumps(value, 5, buffer_callback=is_copied), large)


def receiving_object(link: Link) -> Transfer:
    pickled, large = yield from link.receiving_message()
    return pickle.loads(pickled, buffers=large)


def reporting(runtime: Runtime, loop: Callable[..., None], *arguments: Any) -> None:
    """For a thread, whose failure is the node's."""
    try:
        loop(*arguments)
    except Exception as error:
        runtime.controller.send(describe(error))


@dataclass(frozen=True)
class Call:
    link: Link
    name: str
    arguments: Sequence[Any] = ()
    specs: Sequence[Any] = ()
    """Of its results. Only a graph needs them."""


def request(calls: Iterable[Call]) -> list[list[Array]]:
    """At most one for each link. All are under way at once."""

    def transfer(call: Call) -> Transfer:
        yield from call.link.sending_message(call.name, [*map(np.asarray, call.arguments)])
        return (yield from call.link.receiving_message())[1]

    return complete(*map(transfer, calls))


def request_in_graph(calls: Sequence[Call]) -> list[list[Any]]:
    def on_arrays(*arrays: Array) -> list[Array]:
        given = iter(arrays)
        filled = (Call(c.link, c.name, [*islice(given, len(c.arguments))]) for c in calls)
        return [*chain(*request(filled))]

    arguments = [tensor for call in calls for tensor in call.arguments]
    dtypes = [spec.dtype for call in calls for spec in call.specs]
    results = iter(in_python(on_arrays, arguments, dtypes))
    return [[tf.ensure_shape(next(results), spec.shape) for spec in call.specs] for call in calls]

"""Training with the weights on parameter servers, over TensorFlow's RPC operations.

A ps builds the same model, owns some of its weights, and runs the optimizer for those.
"""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfos_app.node.runtime import Runtime
from tfos_app.topology import ps_of
from tfos_app.training.all_reduce import AllReduce, Transport
from tfos_app.training.state import ModelState
from tfos_app.training.updates import Packed, Update, size_of

rpc = tf.distribute.experimental.rpc


def serve(runtime: Runtime, state: ModelState, updates: Sequence[Update], xla: bool) -> Any:
    """Starts this ps, and returns its server, which must stay referenced."""
    server = rpc.Server.create("grpc", runtime.endpoints[runtime.node])
    lock = tf.CriticalSection()

    def register(name: str, function: Callable[..., Any], signature: Sequence[Any] = ()) -> None:
        def locked(*tensors: Any) -> Any:
            return lock.execute(lambda: function(*tensors), exclusive_resource_access=False)

        server.register(name, _traced(locked, signature))

    touched: set[int] = set()
    for index, part in _place(updates, runtime.cluster.ps)[runtime.node.index].items():
        push = partial(_push, part, part.applier(xla))
        # The trace shows which of the optimizer's variables go with these weights.
        touched |= set(
            map(id, _traced(partial(_push, part, part.apply), part.signature()).variables)
        )
        register(f"push{index}", push, part.signature())
        register(f"pull{index}", partial(_read, _returned(part)))
    positions = [n for n, variable in enumerate(state.shared) if id(variable.value) in touched]
    if owned := [state.shared[n] for n in positions]:
        register("read", partial(_read, owned))
        register("write", partial(_write, owned), _specs(owned))
    server.start()
    runtime.link.gather(positions, everyone=True)
    return server, lock


class ParameterServers(AllReduce):
    """Asynchronous: each worker pushes its own gradient. Synchronous: the chief pushes the sum."""

    def __init__(
        self,
        runtime: Runtime,
        transport: Transport,
        state: ModelState,
        updates: Sequence[Update],
        sync: bool,
    ) -> None:
        super().__init__(transport)
        self._link, self._is_chief, self._sync = runtime.link, runtime.node.is_chief, sync
        self._shards = _place(updates, runtime.cluster.ps)
        if self._is_chief and runtime.cluster.ps > 1 and _need_one_place(updates):
            runtime.link.warn(
                "All weights stay on ps:0, since the optimizer needs them in one place "
                "(global_clipnorm, use_ema, loss scaling or a custom apply)."
            )
        reports: list[Any] = runtime.link.gather(None, everyone=True)
        servers = ps_of(runtime.cluster)
        positions = reports[runtime.cluster.workers :][: len(servers)]
        self._owned = {
            server: [state.shared[n] for n in owned]
            for server, owned in enumerate(positions)
            if owned
        }
        with runtime.link.awaiting_peers():
            self._clients = [
                rpc.Client.create("grpc", runtime.endpoints[node], name=f"ps{node.index}")
                for node in servers
            ]
        self._read_all = tf.function(self._read_all_in_graph, autograph=False)
        self._write_all = tf.function(self._write_all_in_graph, autograph=False)

    def updater(self, index: int, update: Update, xla: bool) -> Callable[[Packed], object]:
        parts = {n: shard[index] for n, shard in enumerate(self._shards) if index in shard}

        def push(packed: Packed) -> list[Any]:
            gradients = update.unpack(packed)
            split = {
                n: part.pack(gradients) if len(parts) > 1 else packed for n, part in parts.items()
            }
            return self._fetch(f"push{index}", {n: _returned(p) for n, p in parts.items()}, split)

        def push_sum(packed: Packed) -> None:
            total = self.combine(packed)
            with tf.control_dependencies(push(total) if self._is_chief else total):
                applied = self.transport.sum(tf.identity(tf.zeros([1])))
            if not self._is_chief:
                with tf.control_dependencies([applied]):
                    self._fetch(f"pull{index}", {n: _returned(p) for n, p in parts.items()})

        return push_sum if self._sync else push

    def publish(self) -> None:
        self._link.gather(None)
        if self._is_chief:
            with self._link.awaiting_peers():
                self._write_all()
        self._link.gather(None)

    @contextlib.contextmanager
    def paused(self, *, changing: bool) -> Iterator[None]:
        with self._link.awaiting_peers():
            self._read_all()
        yield
        if changing:
            self.publish()
        else:
            # No worker may push while another still reads.
            self._link.gather(None)

    def _read_all_in_graph(self) -> None:
        self._fetch("read", self._owned)

    def _write_all_in_graph(self) -> None:
        for server, owned in self._owned.items():
            self._clients[server].call("write", _read(owned), [tf.TensorSpec([])]).get_value()

    def _fetch(
        self, method: str, wanted: dict[int, list[Any]], arguments: dict[int, Packed] | None = None
    ) -> list[Any]:
        """Calls all the servers at once, and assigns what they answer to the local variables."""
        calls = {
            server: self._clients[server].call(
                method, arguments[server] if arguments else [], _specs(variables)
            )
            for server, variables in wanted.items()
        }
        answers = {server: call.get_value() for server, call in calls.items()}
        for server, values in answers.items():
            _write(wanted[server], *values)
        return [values[0] for values in answers.values()]


def _place(updates: Sequence[Update], servers: int) -> list[dict[int, Update]]:
    """For each ps, its part of each update. Weights are spread evenly, the largest first."""
    loads = [(0, server) for server in range(1 if _need_one_place(updates) else servers)]
    variables = {id(v): v for update in updates for v in update.variables}
    owners = {}
    for variable in sorted(variables.values(), key=size_of, reverse=True):
        load, server = loads[0]
        owners[id(variable)] = server
        heapq.heapreplace(loads, (load + size_of(variable), server))

    def shard(server: int) -> dict[int, Update]:
        parts = (update.restricted(lambda v: owners[id(v)] == server) for update in updates)
        return {index: part for index, part in enumerate(parts) if part.variables}

    return [shard(server) for server in range(servers)]


def _need_one_place(updates: Sequence[Update]) -> bool:
    optimizers = [update.optimizer for update in updates]
    # An optimizer that is called twice in a step counts both calls on every ps that it is on.
    return len(set(map(id, optimizers))) < len(optimizers) or any(
        type(each).apply is not keras.optimizers.Optimizer.apply
        or each.global_clipnorm
        or each.use_ema
        for each in optimizers
    )


def _returned(part: Update) -> list[Any]:
    """What a worker needs after an update: the weights, and scalars such as the loss scale."""
    return [*part.variables, *(v for v in part.optimizer.variables if not len(v.shape))]


def _push(part: Update, apply: Callable[[Packed], None], *packed: Any) -> list[Any]:
    apply(list(packed))
    return _read(_returned(part))


def _read(variables: Sequence[Any]) -> list[Any]:
    return [variable.value.read_value() for variable in variables]


def _write(variables: Sequence[Any], *values: Any) -> list[Any]:
    for variable, value in zip(variables, values, strict=True):
        variable.value.assign(value, read_value=False)
    return [tf.zeros([])]


def _specs(variables: Sequence[Any]) -> list[Any]:
    return [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]


def _traced(function: Callable[..., Any], signature: Sequence[Any]) -> Any:
    traceable = tf.function(lambda *tensors: function(*tensors), autograph=False)
    return traceable.get_concrete_function(*signature)

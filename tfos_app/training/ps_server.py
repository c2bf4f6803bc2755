"""A ps builds the same model, owns some of its weights, and runs the optimizer for those."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfos_app.node.reports import describe
from tfos_app.node.runtime import Runtime
from tfos_app.topology import Node, workers_of
from tfos_app.training import ps_placement as placement
from tfos_app.training.mailbox import Address, Mailbox
from tfos_app.training.regions import may_share
from tfos_app.training.state import ModelState
from tfos_app.training.updates import Packed, Update

_MAILBOXES_PER_WORKER = 2
# Many updates of one moving average at once would overshoot.
_MOST_OVERLAPPING = 4


@dataclass
class Announcement:
    owned: list[int] = field(default_factory=list)
    """Positions in the model's shared state."""
    mailboxes: dict[tuple[int | None, int], Address] = field(default_factory=dict)
    """By a worker's rank and an update's index."""


def pool_size(runtime: Runtime) -> int:
    """Each mailbox keeps one of TensorFlow's threads waiting, and the RPC server needs its own."""
    return _MAILBOXES_PER_WORKER * len(_neighbours(runtime)) + max(2, runtime.cores)


def serve(runtime: Runtime, state: ModelState, updates: Sequence[Update], xla: bool) -> None:
    """Runs this ps until the attempt ends."""
    server = tf.distribute.experimental.rpc.Server.create("grpc", runtime.endpoints[runtime.node])
    lock, announcement = tf.CriticalSection(), Announcement()
    touched: set[int] = set()
    few = runtime.cluster.workers <= _MOST_OVERLAPPING
    in_turn = not (few and all(_may_overlap(update.optimizer) for update in updates))

    def register(name: str, function: Callable[..., Any], signature: Sequence[Any] = ()) -> Any:
        def locked(*tensors: Any) -> Any:
            return lock.execute(lambda: function(*tensors), exclusive_resource_access=False)

        handler = locked if in_turn else function
        server.register(name, traced := _traced(handler, signature))
        # The trace shows which of the optimizer's variables go with this ps's weights.
        touched.update(map(id, traced.variables if name.startswith("push") else ()))
        return handler

    for index, part in placement.place(updates, runtime.cluster.ps)[runtime.node.index].items():
        push = register(f"push{index}", partial(_push, part, part.applier(xla)), part.signature())
        register(f"pull{index}", partial(placement.read, placement.returned(part)))
        if index < _MAILBOXES_PER_WORKER:
            for rank, address in _offer_mailboxes(runtime, part, push).items():
                announcement.mailboxes[rank, index] = address
    announcement.owned = [n for n, each in enumerate(state.shared) if id(each.value) in touched]
    if owned := [state.shared[n] for n in announcement.owned]:
        register("read", partial(placement.read, owned))
        register("write", partial(placement.write, owned), placement.specs(owned))
    server.start()
    runtime.link.gather(announcement, everyone=True)
    runtime.link.serve()


def _offer_mailboxes(runtime: Runtime, part: Update, push: Any) -> dict[int | None, Address]:
    def answer(loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:
            runtime.link.send(describe(error))

    specs, addresses = placement.mailbox_specs(part), {}
    for worker in _neighbours(runtime) if specs else ():
        mailbox, addresses[worker.rank] = Mailbox.offer(specs or ())
        threading.Thread(target=answer, args=(mailbox.answering(push),), daemon=True).start()
    return addresses


def _may_overlap(optimizer: Any) -> bool:
    """Each assignment is atomic, and that is enough unless the optimizer branches on its state."""
    plain = type(optimizer).apply is keras.optimizers.Optimizer.apply
    return plain and not (optimizer.gradient_accumulation_steps or optimizer.use_ema)


def _neighbours(runtime: Runtime) -> list[Node]:
    return [each for each in workers_of(runtime.cluster) if may_share(runtime, runtime.node, each)]


def _push(part: Update, apply: Callable[[Packed], None], *packed: Any) -> list[Any]:
    apply(list(packed))
    return placement.read(placement.returned(part))


def _traced(function: Callable[..., Any], signature: Sequence[Any]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*signature)

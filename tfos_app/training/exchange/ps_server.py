"""A ps builds the same model, owns some of its weights, and runs the optimizer for those."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf
from keras import optimizers

from tfos_app.cluster.node.runtime import Runtime
from tfos_app.cluster.topology import Node, workers_of
from tfos_app.models.keras_internals import require_attributes
from tfos_app.models.state import ModelState
from tfos_app.models.tf_internals import nodes_in
from tfos_app.training.exchange import ps_placement as placement
from tfos_app.training.exchange import rpc
from tfos_app.training.exchange.applying import applier
from tfos_app.training.exchange.mailbox import Address, Mailbox
from tfos_app.training.exchange.shared_memory import may_share
from tfos_app.training.step.updates import Packed, Update, in_buckets

_MAILBOXES_PER_WORKER = 2
# Each level of an optimizer's nested branches holds a thread.
_FOR_BRANCHES = 2
_IDS = tf.TensorSpec([None], tf.int64)
# Many updates of one moving average at once would overshoot.
_MOST_OVERLAPPING = 4
_ONLY_ADDING = (optimizers.Adam, optimizers.AdamW, optimizers.Adagrad, optimizers.SGD)
_OVERWRITING_OPTIONS = ("amsgrad", "momentum", "gradient_accumulation_steps", "use_ema")


@dataclass
class Announcement:
    owned: list[int] = field(default_factory=list)
    """Positions in the model's shared state."""
    mailboxes: dict[tuple[int | None, int], Address] = field(default_factory=dict)
    """By a worker's rank and an update's index."""


def pool_size(runtime: Runtime) -> int:
    """Each mailbox keeps one of TensorFlow's threads waiting, and calls over links need theirs."""
    return _MAILBOXES_PER_WORKER * len(_neighbours(runtime)) + max(2, runtime.cores) + _FOR_BRANCHES


def serve(
    server: rpc.Server, runtime: Runtime, state: ModelState, updates: Sequence[Update], xla: bool
) -> None:
    """Runs this ps until the attempt ends."""
    # Grappler would rewrite an update in a call over a link, and not in a mailbox's loop. The
    # rounding would then depend on the host that a restart puts this ps on.
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    announcement = Announcement()
    guarded = _guard(runtime.cluster.worker_count, updates)
    touched: set[int] = set()
    for index, part in placement.place(updates, runtime.cluster.ps)[runtime.node.index].items():
        push = guarded(partial(_push, part, applier(part, xla)))
        # The trace shows which of the optimizer's variables go with this ps's weights.
        traced = server.register(f"push{index}", push, part.signature())
        touched.update(map(id, traced.variables))
        server.register(f"pull{index}", partial(placement.read, placement.returned(part)))
        for number, table in enumerate(part.sparse):
            server.register(f"rows{index}-{number}", partial(_rows, table), [_IDS])
        # A mailbox's loop has no oneDNN, and would round Muon's products differently.
        multiplies = any("MatMul" in node.op for node in nodes_in(traced.graph))
        if index < _MAILBOXES_PER_WORKER and not multiplies:
            for rank, address in _offer_mailboxes(runtime, part, push).items():
                announcement.mailboxes[rank, index] = address
    announcement.owned = [n for n, each in enumerate(state.shared) if id(each.value) in touched]
    for number, bucket in enumerate(in_buckets([state.shared[n] for n in announcement.owned])):
        server.register(f"read{number}", partial(placement.read, bucket))
        server.register(f"write{number}", partial(placement.write, bucket), placement.specs(bucket))
    runtime.controller.gather(announcement, everyone=True)
    runtime.controller.serve()


def _offer_mailboxes(runtime: Runtime, part: Update, push: Any) -> dict[int | None, Address]:
    addresses: dict[int | None, Address] = {}
    if specs := placement.mailbox_specs(part):
        for worker in _neighbours(runtime):
            mailbox, addresses[worker.rank] = Mailbox.offer(*specs)
            loop = partial(rpc.reporting, runtime, mailbox.answering(push))
            threading.Thread(target=loop, daemon=True).start()
    return addresses


def _guard(workers: int, updates: Sequence[Update]) -> Callable[[Any], Any]:
    """Wraps an update so that it waits its turn, where updates must not overlap."""
    if workers <= _MOST_OVERLAPPING and all(map(_may_overlap, updates)):
        for update in updates:
            # Keras reads the count and then assigns it, which would lose overlapping updates.
            count = update.optimizer.iterations
            require_attributes(count, "assign_add")
            vars(count)["assign_add"] = count.value.assign_add
        return lambda function: function
    in_turn = partial(tf.CriticalSection().execute, exclusive_resource_access=False)
    return lambda function: lambda *tensors: in_turn(lambda: function(*tensors))


def _may_overlap(update: Update) -> bool:
    """Whether it only adds to its variables. An addition is atomic; a read and a write are not."""
    optimizer = update.optimizer
    return (
        type(optimizer) in _ONLY_ADDING
        and not any(getattr(optimizer, option, None) for option in _OVERWRITING_OPTIONS)
        and not any(variable.constraint for variable in update.variables)
    )


def _only_reads(update: Update) -> bool:
    """Whether it is known to keep none of its gradients as they are."""
    is_stock = type(update.optimizer) in _ONLY_ADDING and "update_step" not in vars(
        update.optimizer
    )
    return is_stock and not any(getattr(v, "overwrite_with_gradient", 0) for v in update.variables)


def _neighbours(runtime: Runtime) -> list[Node]:
    return [each for each in workers_of(runtime.cluster) if may_share(runtime, runtime.node, each)]


def _rows(table: Any, ids: Any) -> list[Any]:
    return [table.value.sparse_read(ids)]


def _push(part: Update, apply: Callable[[Packed], None], *packed: Any) -> list[Any]:
    graph = tf.compat.v1.get_default_graph()
    before = len(graph.get_operations())
    # A gradient that ended up in a variable would change with the mailbox's next request.
    apply([*packed] if _only_reads(part) else [tf.raw_ops.DeepCopy(x=each) for each in packed])
    # The reply also ends the turn. It must wait even for a write that no weight depends on, such as
    # that of Lion's momentum.
    added = graph.get_operations()[before:]
    uses = [op for op in added if any(given.dtype == tf.resource for given in op.inputs)]
    with tf.control_dependencies(uses):
        return placement.read(placement.returned(part))

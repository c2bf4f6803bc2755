"""What a worker, a ps and the evaluator each do in `fit`."""

import contextlib
import os
import sys
from functools import cache, partial
from typing import Any

import keras
import psutil
import tensorflow as tf

from tfos_app.cluster import messages
from tfos_app.cluster.node.checks import load_function
from tfos_app.cluster.node.runtime import Runtime
from tfos_app.cluster.topology import workers_of
from tfos_app.errors import SpecError
from tfos_app.models.saving import building, stored_code
from tfos_app.models.saving.export import custom_objects
from tfos_app.models.tf_internals import has_started
from tfos_app.runs.checkpoints import Checkpoints, DamagedArchive
from tfos_app.runs.lease import check_held
from tfos_app.system.pickling import dumps_with_source
from tfos_app.training.checkpoints.manager import CheckpointManager, TrainState
from tfos_app.training.checkpoints.tables import with_tables
from tfos_app.training.exchange import in_graph, ps_client, ps_server, rpc
from tfos_app.training.exchange.all_reduce import AllReduce
from tfos_app.training.exchange.hosts import connect_workers
from tfos_app.training.exchange.transport import Alone, Transport
from tfos_app.training.export import export
from tfos_app.training.recording.curves import write_evaluation
from tfos_app.training.recording.recorder import Recorder
from tfos_app.training.rounds import agree_on_weights
from tfos_app.training.setup import Setup, set_up
from tfos_app.training.step import timing
from tfos_app.training.survey import survey
from tfos_app.training.trainer import Trainer
from tfos_app.training.users_code import forget_users_modules

_EVALUATOR_POLL_S = 0.5


def play_role(pickled_config: bytes, sync: bool, runtime: Runtime) -> object:
    _first_modules()
    if not has_started():
        tf.config.threading.set_inter_op_parallelism_threads(_pool_size(runtime))
        _take_own_cores(runtime)
    elif runtime.survivor.attempts:
        _start_over()
        _take_own_cores(runtime)
    is_summing = sync and runtime.node.is_worker
    transport = connect_workers(runtime) if is_summing else Alone()
    setup = set_up(load_function(pickled_config), runtime, transport)
    in_graph.token()  # not before the model, whose code may still configure TensorFlow
    tables, is_ps = setup.tables, runtime.node.role == "ps"
    server = rpc.Server(tables.owner.answer if tables.owner else None)
    with server.listening(runtime) if is_ps or tables.is_served_here else contextlib.nullcontext():
        if tables.layout.specs:
            runtime.controller.barrier(everyone=True)
        if runtime.node.is_worker:
            return _work(setup, transport)
        use_xla = runtime.controller.from_chief(False, everyone=True)
        if is_ps:
            ps_server.serve(server, runtime, setup.state, setup.updates, use_xla)
        else:
            _evaluate(setup)
    return None


@cache
def _first_modules() -> list[str]:
    """Those that were there before any code of the user's."""
    return [*sys.modules]


def _start_over() -> None:
    """Makes a survivor's process like a fresh one, since all must trace the same step."""
    forget_users_modules(spared=_first_modules())
    timing.FOR_PEERS.others.clear()
    keras.backend.clear_session()


def _pool_size(runtime: Runtime) -> int:
    if runtime.node.role == "ps":
        return ps_server.pool_size(runtime)
    # On one core, a second thread only adds switching.
    return 1 if runtime.cores == 1 and not tf.config.list_physical_devices("GPU") else 2


def _work(setup: Setup, transport: Transport) -> dict[str, Any] | None:
    config, runtime, folder = setup.config, setup.runtime, setup.runtime.folder
    checkpoints = CheckpointManager(config, runtime, setup.call, setup.state, setup.tables)
    saved = checkpoints.latest()
    position = checkpoints.restore(saved) if saved else _start(setup)
    choice = runtime.node.is_chief and setup.choose_xla(bool(saved["xla"]) if saved else None)
    use_xla = runtime.controller.from_chief(choice, everyone=True)
    setup.state.seed_tensorflow(config.seed, runtime.rank, position.updates)
    exchange = _exchange(setup, transport)
    result = runtime.controller.from_chief(_stored_result(setup, position))
    is_edit_seen = result is None or "program" in (saved or {})
    if result is None:
        optimizers = [update.optimizer for update in setup.step.updates]
        with Recorder(runtime, config, optimizers, position, saved) as recorder:
            trainer = Trainer(setup, exchange, checkpoints, recorder, position, use_xla)
            if setup.is_replicated:
                runtime.survivor.rescue = checkpoints.rescue
                runtime.controller.send(messages.Interruptible())
            trainer.train(saved["callbacks"] if saved else None)
            setup.tables.gather_on_disk()
            stored = survey(setup)
            if runtime.node.is_chief:
                check_held(folder, runtime.lease_uri)
                folder.remove(folder.result)
                export(setup, stored)
        result = {"updates": position.updates, "history": position.history, "xla": use_xla}
        if runtime.node.is_chief:
            folder.write_json(folder.metrics, position.history)
            # The result goes last: while it is there, the model beside it is whole and current.
            folder.write_json(folder.result, result)
    elif runtime.node.is_chief:
        runtime.controller.warn(
            f"Nothing was trained: {folder.uri} holds a finished run of this call, and this is its "
            'stored result. To train afresh, pass resume="restart" or another run_dir.'
            + ("" if is_edit_seen else " That run recorded no code, so no edit of it can be seen.")
        )
    if not runtime.node.is_chief:
        return None
    # Pickled apart, so that the driver imports TensorFlow only if it loads the model.
    report = {**result, "custom_objects": dumps_with_source(custom_objects(setup.model))}
    builder = building.builder_of(setup.model)
    own = {
        stored_code.PREPROCESS: config.preprocess,
        stored_code.BUILDER: builder and builder.stored(),
    }
    if is_edit_seen and (own := {name: code for name, code in own.items() if code}):
        with runtime.controller.under_storage_deadline():
            read = partial(stored_code.own_code_for, folder.model, own)
            report["own_code"] = folder.retry("reading the model", read)
    return report


def _start(setup: Setup) -> TrainState:
    folder = setup.runtime.folder
    if setup.runtime.node.is_chief and (folder.has(folder.model) or folder.has(folder.saved_model)):
        raise SpecError(
            f"{folder.uri} holds a model, and no checkpoint to resume from. Choose another "
            "run_dir; to go on from that model, pass it as initial_weights."
        )
    agree_on_weights(setup.state, setup.runtime.controller)
    setup.state.spread_seeds(setup.runtime.rank)
    setup.tables.begin(are_loaded=False)
    return TrainState()


def _stored_result(setup: Setup, position: TrainState) -> dict[str, Any] | None:
    """The result of a run that has nothing left to do."""
    folder = setup.runtime.folder
    if not (setup.runtime.node.is_chief and position.is_finished(setup.config)):
        return None
    result = folder.read_json(folder.result)
    is_current = isinstance(result, dict) and result.get("updates") == position.updates
    return result if is_current and folder.has(folder.model) else None


def _exchange(setup: Setup, transport: Transport) -> AllReduce:
    if not setup.runtime.cluster.ps:
        setup.tables.step_through(transport)
        return AllReduce(transport, setup.runtime.node.is_chief, setup.tables)
    return ps_client.ParameterServers(
        setup.runtime, transport, setup.state, setup.updates, setup.config.sync, setup.tables
    )


def _evaluate(setup: Setup) -> None:
    controller = setup.runtime.controller
    if setup.runtime.cluster.ps:
        controller.gather(ps_server.Announcement(), everyone=True)  # the servers' announcement
    checkpoints = Checkpoints(setup.runtime.folder, setup.runtime.scratch)
    finished = False
    while not finished:
        with controller.awaiting_peers():
            finished = controller.workers_done.wait(_EVALUATOR_POLL_S)
        for name in checkpoints.unscored():
            _score(setup, checkpoints, name)
    checkpoints.prune(setup.config.keep_checkpoints)


def _score(setup: Setup, checkpoints: Checkpoints, name: str) -> None:
    assert setup.validator
    folder = setup.runtime.folder
    try:
        with setup.runtime.controller.under_storage_deadline():
            saved = checkpoints.read(checkpoints.uri(name))
        saved = with_tables(saved, checkpoints, setup.runtime, slots=False)
    except DamagedArchive as error:
        return folder.write_json(folder.evaluation(name), {"error": str(error)})
    setup.state.load_weights(saved["weights"])
    setup.tables.fill_watched()
    logs = setup.validator.logs([setup.validator.score()])
    write_evaluation(folder, saved["position"]["updates"], logs)
    return folder.write_json(folder.evaluation(name), logs)


def _take_own_cores(runtime: Runtime) -> None:
    """Pins each worker of this host, if together they fill its cores, whose caches then keep it.

    With cores to spare, other jobs may be using the very ones that we would pick.
    """
    if not (runtime.node.is_worker and hasattr(os, "sched_getaffinity")):
        return
    here = list(filter(runtime.shares_host_with, workers_of(runtime.cluster)))
    usable, first = _usable_cores(), here.index(runtime.node) * runtime.cores
    is_filled = len(here) * runtime.cores == len(usable)
    own = usable[first : first + runtime.cores] if is_filled else usable
    # Affinity belongs to a thread, and importing TensorFlow has already started some.
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread.id, own)


@cache
def _usable_cores() -> list[int]:
    """As they were before any pinning."""
    return sorted(os.sched_getaffinity(0))

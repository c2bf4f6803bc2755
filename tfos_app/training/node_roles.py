"""What a worker, a ps and the evaluator each do in `fit`."""

from typing import Any

import cloudpickle
import tensorflow as tf

from tfos_app.errors import SpecError
from tfos_app.node.checks import load_function
from tfos_app.node.runtime import Runtime
from tfos_app.runs.archive import DamagedArchive
from tfos_app.runs.checkpoints import Checkpoints
from tfos_app.runs.lease import check_held
from tfos_app.training import ps_client, ps_server
from tfos_app.training.all_reduce import AllReduce, Alone, Transport, connect_workers
from tfos_app.training.cores import take_own_cores
from tfos_app.training.curves import write_evaluation
from tfos_app.training.export import custom_objects, export
from tfos_app.training.fingerprint import require_same
from tfos_app.training.recipe import FitFunction
from tfos_app.training.recorder import recorder_for
from tfos_app.training.rounds import combined
from tfos_app.training.setup import Setup, set_up
from tfos_app.training.snapshots import Position, Snapshots
from tfos_app.training.stepper import choose_xla
from tfos_app.training.trainer import Trainer

_EVALUATOR_POLL_S = 0.5


def play_role(function: FitFunction, runtime: Runtime) -> object:
    tf.config.threading.set_inter_op_parallelism_threads(_pool_size(runtime))
    take_own_cores(runtime)
    is_summing = function.sync and runtime.node.is_worker
    transport = connect_workers(runtime) if is_summing else Alone()
    setup = set_up(load_function(function.pickled_recipe), runtime)
    if runtime.node.is_worker:
        return _work(setup, transport)
    use_xla = runtime.link.from_chief(False, everyone=True)
    if runtime.node.role == "ps":
        ps_server.serve(runtime, setup.state, setup.anatomy.updates, use_xla)
    else:
        _evaluate(setup)
    return None


def _pool_size(runtime: Runtime) -> int:
    if runtime.node.role == "ps":
        return ps_server.pool_size(runtime)
    # On one core, a second thread only adds switching.
    return 1 if runtime.cores == 1 and not tf.config.list_physical_devices("GPU") else 2


def _work(setup: Setup, transport: Transport) -> dict[str, Any] | None:
    recipe, runtime, folder = setup.recipe, setup.runtime, setup.runtime.folder
    snapshots = Snapshots(recipe, runtime)
    saved = snapshots.latest()
    position = _resume(setup, snapshots, saved) if saved else _start(setup)
    choice = bool(saved["xla"]) if saved else runtime.node.is_chief and choose_xla(setup)
    use_xla = runtime.link.from_chief(choice, everyone=True)
    exchange = _exchange(setup, transport)
    result = runtime.link.from_chief(_stored_result(setup, position))
    if result is None:
        with recorder_for(setup, position, saved) as recorder:
            trainer = Trainer(setup, exchange, snapshots, recorder, position, use_xla)
            trainer.train(saved["callbacks"] if saved else None)
            if runtime.node.is_chief:
                check_held(folder, runtime.lease_uri)
                folder.remove(folder.result)
                export(setup.model, recipe, runtime)
        result = {"updates": position.updates, "history": position.history, "xla": use_xla}
        if runtime.node.is_chief:
            folder.write_json(folder.metrics, position.history)
            # The result goes last: while it is there, the model beside it is whole and current.
            folder.write_json(folder.result, result)
    if not runtime.node.is_chief:
        return None
    # Pickled apart, so that the driver imports TensorFlow only if it loads the model.
    return {**result, "custom_objects": cloudpickle.dumps(custom_objects(setup.model))}


def _start(setup: Setup) -> Position:
    folder = setup.runtime.folder
    if setup.runtime.node.is_chief and (folder.has(folder.model) or folder.has(folder.saved_model)):
        raise SpecError(
            f"{folder.uri} holds a model, and no checkpoint to resume from. Choose another "
            "run_dir; to go on from that model, pass it as initial_weights."
        )
    if setup.initial_weights:
        setup.initial_weights.load(setup.model, setup.state)
    setup.state.agree_with_chief(setup.runtime.link)
    setup.state.spread_seeds(setup.runtime.rank)
    return Position()


def _resume(setup: Setup, snapshots: Snapshots, saved: dict[str, Any]) -> Position:
    require_same(saved["fingerprint"], setup.fingerprint, setup.runtime.folder.uri)
    return snapshots.restore(saved, setup.state)


def _stored_result(setup: Setup, position: Position) -> dict[str, Any] | None:
    """The result of a run that has nothing left to do."""
    folder = setup.runtime.folder
    if not (setup.runtime.node.is_chief and position.is_finished(setup.recipe)):
        return None
    result = folder.read_json(folder.result)
    is_current = isinstance(result, dict) and result.get("updates") == position.updates
    return result if is_current and folder.has(folder.model) else None


def _exchange(setup: Setup, transport: Transport) -> AllReduce:
    if not setup.runtime.cluster.ps:
        return AllReduce(transport)
    return ps_client.ParameterServers(
        setup.runtime, transport, setup.state, setup.anatomy.updates, setup.recipe.sync
    )


def _evaluate(setup: Setup) -> None:
    link = setup.runtime.link
    if setup.runtime.cluster.ps:
        link.gather(ps_server.Announcement(), everyone=True)  # the servers' announcement
    checkpoints = Checkpoints(setup.runtime.folder, setup.runtime.scratch)
    finished = False
    while not finished:
        with link.awaiting_peers():
            finished = link.workers_done.wait(_EVALUATOR_POLL_S)
        for name in checkpoints.unscored():
            _score(setup, checkpoints, name)
    checkpoints.prune(setup.recipe.keep_checkpoints)


def _score(setup: Setup, checkpoints: Checkpoints, name: str) -> None:
    assert setup.validator
    folder = setup.runtime.folder
    try:
        with setup.runtime.link.under_storage_deadline():
            saved = checkpoints.read(checkpoints.uri(name))
    except DamagedArchive as error:
        return folder.write_json(folder.evaluation(name), {"error": str(error)})
    setup.state.load_weights(saved["weights"])
    logs = combined(setup.state, setup.validator.log_names, [setup.validator.score(setup.state)])
    write_evaluation(folder, saved["position"]["updates"], logs)
    return folder.write_json(folder.evaluation(name), logs)

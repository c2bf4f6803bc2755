"""`fit`: `run` with our own node function, which trains a Keras model."""

import contextlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from tfos_app.api import arguments, origin
from tfos_app.api.default_cluster import choose_cluster
from tfos_app.api.result import FitResult
from tfos_app.api.uploads import Uploads
from tfos_app.api.watchers import Watchers
from tfos_app.cluster.controller.job import Job, pickle_for_nodes
from tfos_app.cluster.needs import FIT
from tfos_app.cluster.topology import workers_of
from tfos_app.errors import SpecError
from tfos_app.models.columns import BatchFunction, Columns, ColumnUses
from tfos_app.models.saving import stored_code
from tfos_app.models.settings import KerasSettings
from tfos_app.runs.earlier import Move
from tfos_app.runs.monitoring.board import board_during
from tfos_app.spark import session
from tfos_app.spark.session import PathLike
from tfos_app.spec import Cluster, Spark, check_count
from tfos_app.training import train
from tfos_app.training.callback_digest import callbacks_digest
from tfos_app.training.config import FitConfig, detached, paths_of


def fit(
    build_model: Callable[[], Any],
    data: Any,
    *,
    x: Columns,
    y: Columns | None = None,
    cluster: Cluster | None = None,
    run_dir: PathLike | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    validation: Any = None,
    sample_weight: Columns | None = None,
    class_weight: Mapping[int, float] | None = None,
    callbacks: Sequence[Any] | None = None,
    driver_callbacks: Sequence[Any] | None = None,
    shuffle: bool = True,
    sync: bool | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    max_restarts: int = 2,
    resume: bool | Literal["restart"] = True,
    initial_weights: PathLike | None = None,
    skip_mismatch: bool = False,
    fill: Mapping[str, Any] | None = None,
    preprocess: BatchFunction | None = None,
    augment: BatchFunction | None = None,
    adapt: bool | Sequence[str] = False,
    per_worker: bool = False,
    checkpoint_every_s: float = 300,
    keep_checkpoints: int = 3,
    verbose: bool = True,
    tensorboard: bool | int = False,
) -> FitResult:
    """Trains a Keras 3 model on the nodes of a cluster.

    An epoch uses every row once. A synchronous run equals Keras in one process on the same batches,
    up to rounding. The same call with the same `run_dir` resumes, or returns the stored result.

    Args:
        build_model: A function that returns a compiled model. Every node calls it.
        data: A DataFrame of Spark, pandas or pandas-on-Spark, an RDD, an Arrow table, a dict of
            arrays, or the URI of TFRecord or Parquet files.
        x: The model's input: a column, a list of columns, or a dict from input names to columns.
            A struct's field or a map's key is named with a dot.
        y: The target, in the same forms. Leave it out if the model computes its own loss.
        cluster: The nodes to reserve. None joins the cluster that surrounds this process, or else
            picks one on Spark or on this machine, and says which.
        run_dir: The folder for checkpoints, logs and the model, which all hosts must reach. By
            default it is a new one under `tfos-runs`.
        epochs: Passes over the rows, counted from the start of the run.
        batch_size: The rows behind one weight update, over all workers.
        validation: Data to score after each epoch, in the same forms as `data`.
        sample_weight: The column of each row's weight, or a list or a dict of them.
        class_weight: A weight for each class. It needs one `y` column, and no `sample_weight`.
        callbacks: Keras callbacks. Every worker runs them on the same logs, and only the chief runs
            those that write files.
        driver_callbacks: Keras callbacks that run in this thread, and see each epoch's logs once.
            They have no model, but may set its `stop_training`. What one raises ends the run, and
            is raised here. Those of Optuna and MLflow always run here.
        shuffle: Whether to shuffle in each epoch. False keeps the source's order.
        sync: Whether an update sums all workers' gradients. By default it does, unless the cluster
            has a parameter server.
        seed: For the initial weights, the shuffle and random layers.
        max_steps: Stops after this many updates, within `epochs`.
        max_restarts: How often to start again from a checkpoint, after a failure that may pass.
        resume: False refuses a `run_dir` that has been used. "restart" moves its run to
            `earlier-runs` inside it, and trains afresh.
        initial_weights: A `.keras` or `.weights.h5` file, a checkpoint, a finished run's folder or
            MLflow's URI. The optimizer starts afresh. With `adapt`, the vocabularies grow.
        skip_mismatch: True loads the layers that match `initial_weights`, and lists the rest.
        fill: For some columns, the value that replaces a null or NaN. It is stored in the model. By
            default it is that of `initial_weights`.
        preprocess: A function from a dict of NumPy arrays to another, row for row. It gets every
            column, and `x` and `y` name its output. It is stored in the model.
        augment: The same kind of function, run on every training batch.
        adapt: True, or layer names: fits normalization, binning, lookup layers and a
            `FeatureSpace` on all rows.
        per_worker: True accepts a step that is not the same on a worker's share of a batch as on
            the whole, such as one with negatives within the batch. Otherwise that is refused.
        checkpoint_every_s: The most seconds between checkpoints. One is also due after each epoch.
            A run that is elastic, or has a ps or divided tables, writes them as often as is cheap.
        keep_checkpoints: How many of the newest checkpoints stay.
        verbose: Whether to show a progress bar, and a line for each epoch.
        tensorboard: True, or a port: serves the run's curves while it runs.

    Returns:
        A `FitResult`, with the history and the model's path.

    Raises:
        SpecError: The call, its data or its model cannot work, or `run_dir` holds another run.
        LaunchError: No cluster formed.
        StorageError: A store is down, or refused an operation.
        JobFailed: Training failed or diverged, and no restart was left or could help.
    """
    check_count("batch_size", batch_size, 1)
    cluster = arguments.require_cluster(cluster, partial(choose_cluster, batch_size, verbose))
    _check_mode(cluster, sync, validation)
    if resume != "restart" and not isinstance(resume, bool):
        raise SpecError(f'resume must be True, False or "restart"; got {resume!r}')
    if data is None:
        raise SpecError("fit needs data: a table, an RDD, or a URI of files")
    data, validation = session.plain(data), session.plain(validation)
    folder = arguments.run_folder(run_dir, cluster)
    uploads, uses = Uploads(folder), ColumnUses(x, y, sample_weight)
    watchers = Watchers(callbacks, driver_callbacks, epochs)
    callbacks = detached(watchers.on_workers)
    aside = Move.of(folder, paths_of(callbacks)) if resume == "restart" else None
    own_weights, stored_weights = arguments.locate_weights(initial_weights, folder, uploads)
    weights = (
        aside.place_after(folder, stored_weights) if aside and stored_weights else stored_weights
    )
    config = FitConfig(
        build_model=build_model,
        uses=uses,
        epochs=epochs,
        batch_size=batch_size,
        sync=not cluster.ps if sync is None else sync,
        seed=seed,
        shuffle=shuffle,
        max_steps=max_steps,
        class_weight=class_weight,
        callbacks=callbacks,
        initial_weights=weights,
        skip_mismatch=skip_mismatch,
        fill=arguments.fill_for(fill, uses, bool(preprocess), own_weights, folder),
        preprocess=preprocess,
        augment=augment,
        adapt=adapt,
        per_worker=per_worker,
        keras_settings=KerasSettings.current(),
        checkpoint_every_s=checkpoint_every_s,
        keep_checkpoints=keep_checkpoints,
        elastic_up_to=cluster.most_workers if cluster.is_elastic else None,
        is_watched=watchers.exist,
        driver_callbacks=callbacks_digest(watchers.on_driver),
    )
    job = Job(b"", cluster, folder, max_restarts, FIT, resume=bool(resume), verbose=verbose)
    job = arguments.with_training_data(job, config, data, validation, uploads)
    given = {"data": data, "validation": validation}
    start = origin.start_of(initial_weights, weights, folder)
    described = origin.describe(config, cluster, folder, given, watchers.on_driver, start)
    config = replace(config, origin=described)
    function = pickle.dumps(partial(train, pickle_for_nodes(config, vars(config)), config.sync))
    job = replace(job, function=function, set_aside=aside)
    with contextlib.ExitStack() as stack:
        if arguments.is_driver(cluster):
            stack.enter_context(board_during(folder.uri, tensorboard))
            stack.enter_context(watchers.recording(folder, described))
        outcome = arguments.run_where_asked(job, uploads, watchers.hear, stored_weights)
        report = outcome.values[workers_of(cluster)[0].name]
        stored_code.trust(report.get("own_code", {}))
        watchers.end(report["history"])
    folder = replace(folder, uri=outcome.run_dir)
    return FitResult(
        report["history"],
        folder.model,
        folder.uri,
        outcome.attempts,
        folder.read_evaluations(),
        report["custom_objects"],
        folder.identity(),
    )


def _check_mode(cluster: Cluster, sync: bool | None, validation: Any) -> None:
    if sync is False and not cluster.ps:
        raise SpecError("sync=False needs a parameter server: use Cluster(workers=..., ps=1)")
    if cluster.most_workers > cluster.worker_count and cluster.ps and not sync:
        raise SpecError(
            "asynchronous batches depend on the number of workers, so each change would start the "
            "epoch again. Pass sync=True, or give workers one number."
        )
    if (cluster.gpus or 0) > 1 and not isinstance(cluster.launcher, Spark):
        raise SpecError("fit uses one GPU for each worker. Set gpus=1, and ask for more workers.")
    if cluster.evaluator and validation is None:
        raise SpecError("the evaluator needs rows to score: pass validation=...")

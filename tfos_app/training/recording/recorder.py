"""What the chief writes in training besides checkpoints: origin, curves, callbacks' files."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tfos_app.cluster.node.runtime import TRAINING_DATA, Runtime
from tfos_app.system.host import this_host
from tfos_app.training.checkpoints.manager import TrainState
from tfos_app.training.config import FitConfig
from tfos_app.training.recording.callback_files import CallbackFiles, Uploader, redirect
from tfos_app.training.recording.curves import Curves
from tfos_app.training.recording.event_streams import EventStreams
from tfos_app.training.step.timing import StepTimings


class Recorder:
    """On any other worker it writes nothing. `checkpoint` is the one that the run resumes from."""

    def __init__(
        self,
        runtime: Runtime,
        config: FitConfig,
        optimizers: Sequence[Any],
        state: TrainState,
        checkpoint: dict[str, Any] | None,
    ) -> None:
        self._controller, self._state, self._uploader = runtime.controller, state, Uploader(runtime)
        self._runtime, self._origin = runtime, config.origin if runtime.node.is_chief else None
        self._curves: Curves | None = None
        self._files: list[CallbackFiles] = []
        self._streams: list[EventStreams] = []
        if runtime.node.is_chief:
            saved = checkpoint and checkpoint["records"]
            with self._controller.under_storage_deadline():
                for callback in config.callbacks:
                    if files := redirect(callback, runtime, self._uploader, saved, state.epoch):
                        self._files.append(files)
            self._curves = Curves(runtime, optimizers, saved and saved["curves"], state.updates)
            self._streams = [self._curves.streams, *(f.streams for f in self._files if f.streams)]
        self._write_origin()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if not self._curves:
            return
        with self._controller.under_storage_deadline():
            self._roll()
            if kind is None:
                self.await_files()
            for streams in self._streams:
                streams.close(has_failed=kind is not None)

    def count(self, workers: Sequence[StepTimings], seconds: float) -> None:
        if self._curves:
            self._curves.count(workers, seconds)

    def within_epoch(self, logs: Mapping[str, Any]) -> None:
        if self._curves:
            self._curves.within_epoch(self._state.updates, logs)
        self._collect()

    def before_epoch_callbacks(self) -> None:
        if self._curves:
            self._curves.read_rates()

    def after_epoch(self, logs: Mapping[str, Any]) -> None:
        if self._curves:
            self._curves.write(self._state.updates, logs)
        self._write_origin()
        self._collect()

    def after_training(self) -> None:
        """Starts the last uploads, so that they overlap the export."""
        self._collect()
        self._roll()

    def await_files(self) -> None:
        """A checkpoint says that these files were written, so it is committed after them."""
        self._uploader.flush()

    @property
    def is_idle(self) -> bool:
        return self._uploader.wait(0)

    def state(self) -> dict[str, Any]:
        self._collect()
        own = {"curves": self._curves.state()} if self._curves else {}
        return own | {each.key: each.state() for each in self._files}

    def _write_origin(self) -> None:
        """At the start, and again once all rows have been counted."""
        if not self._origin:
            return
        runtime, origin = self._runtime, dict(self._origin)
        origin["versions"] = this_host().versions | origin["versions"]
        datasets = {name: shard.so_far().dataset for name, shard in runtime.shards.items()}
        for name, dataset in datasets.items():
            key = "data" if name == TRAINING_DATA else "validation"
            origin[key] = origin[key] | {"rows": dataset.rows if dataset.is_complete else None}
        (local := runtime.scratch / "origin").write_text(json.dumps(origin, indent=1))
        self._uploader.put(local, runtime.folder.origin)
        if all(dataset.is_complete for dataset in datasets.values()):
            self._origin = None

    def _collect(self) -> None:
        for files in self._files:
            files.collect()

    def _roll(self) -> None:
        for streams in self._streams:
            streams.roll()

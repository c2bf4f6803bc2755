"""Keras callbacks that run in the caller's thread, on what the chief tells."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from tfos_app.errors import SpecError
from tfos_app.training import events
from tfos_app.training.config import check_callback

_NEED_THE_MODEL = {
    *("LearningRateScheduler", "ModelCheckpoint", "ReduceLROnPlateau"),
    *("SwapEMAWeights", "TensorBoard"),
}
_BATCH_HOOKS = {"on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"}
# On a worker, these would report to a copy of the study, or each to a run of its own.
_OF_THE_CALLER = {"optuna", "optuna_integration"}
_logger = logging.getLogger("tfos_app")


class _NoModel(SpecError, AttributeError):
    """Keras asks `hasattr` of a model."""


class _Absent:
    def __getattr__(self, name: str) -> Any:
        raise _NoModel(
            f"a driver callback reads the model's {name}, and the model is on the workers. Only "
            "stop_training is here. Give that callback to fit in callbacks=[...]."
        )


class _AbsentOptimizer(_Absent):
    def __init__(self, settings: dict[str, str]) -> None:
        vars(self)["get_config"] = settings.copy

    def __setattr__(self, name: str, value: object) -> None:
        self.__getattr__(name)


class _AbsentModel(_Absent):
    """It can describe the model, which is all that trackers ask of it."""

    def __init__(self, began: events.TrainingBegan) -> None:
        self.stop_training = False
        self.optimizer, self._summary = _AbsentOptimizer(began.optimizer), began.summary

    def summary(self, print_fn: Callable[[str], object] = print, **_: object) -> None:
        print_fn(self._summary)


def belongs_to_the_caller(callback: object) -> bool:
    kinds = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(callback).__mro__)
    return any(kind[0] in _OF_THE_CALLER or kind == ("mlflow", "MlflowCallback") for kind in kinds)


class DriverCallbacks:
    """Each sees an epoch once, however often the workers have to run it."""

    def __init__(self, callbacks: Sequence[Any], epochs: int) -> None:
        for callback in callbacks:
            _check(callback)
        self._callbacks, self._epochs = callbacks, epochs
        self._begun = self._ended = -1
        self._logs: dict[str, Any] | None = None
        self._stop_after: int | None = None

    def hear(self, event: object) -> bool:
        """Whether to stop."""
        match event:
            case events.TrainingBegan() if self._logs is None:
                self._logs = {name: values[-1] for name, values in event.history.items()}
                self._model = _AbsentModel(event)
                self._call("set_model", self._model)
                self._call("set_params", {"epochs": self._epochs, "steps": None, "verbose": 0})
                self._call("on_train_begin", {})
            case events.EpochBegan(epoch) if epoch > self._begun:
                self._begun = epoch
                self._call("on_epoch_begin", epoch, {})
            case events.EpochEnded(epoch, logs):
                if epoch > self._ended:
                    self._ended, self._logs = epoch, dict(logs)
                    self._call("on_epoch_end", epoch, self._logs)
                    self._stop_after = epoch if self._model.stop_training else None
                return self._stop_after == epoch
        return False

    def end(self) -> None:
        if self._logs is not None:
            self._call("on_train_end", self._logs)

    def _call(self, hook: str, *arguments: object) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)


def _check(callback: Any) -> None:
    check_callback("driver_callbacks", callback)
    kinds, name = type(callback).__mro__, type(callback).__name__
    of_keras = {kind.__name__ for kind in kinds if kind.__module__.startswith("keras.")}
    if of_keras & _NEED_THE_MODEL or ("EarlyStopping" in of_keras and _reads_the_model(callback)):
        raise SpecError(f"this {name} needs the model, so give it to fit in callbacks=[...]")
    own = (vars(kind) for kind in kinds if kind.__name__ not in of_keras)
    if hooks := _BATCH_HOOKS & {hook for each in (vars(callback), *own) for hook in each}:
        _logger.warning("%s runs on the driver, where %s is never called.", name, min(hooks))


def _reads_the_model(stopping: Any) -> bool:
    """It looks there for the direction of a metric."""
    is_told = stopping.mode != "auto" or stopping.monitor in ("loss", "val_loss")
    return stopping.restore_best_weights or not is_told

"""The callbacks on one worker, and their state, which a checkpoint holds.

That of Keras's own is known by name. Of the user's, it is each plain attribute that has changed
since training began, so that a setting can still be edited before a run is continued.
"""

import contextlib
import copy
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_app.models import keras_internals
from tfos_app.models.keras_internals import require_attributes
from tfos_app.training.code_digest import digest
from tfos_app.training.users_code import is_users

_builtin = keras.callbacks
_WRITERS = (_builtin.ModelCheckpoint, _builtin.CSVLogger, _builtin.TensorBoard)
CHIEF_ONLY = (*_WRITERS, _builtin.ProgbarLogger, _builtin.RemoteMonitor)
_KEPT_STATE = {
    _builtin.EarlyStopping: ("wait", "stopped_epoch", "best", "best_weights", "best_epoch"),
    _builtin.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    _builtin.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    _builtin.SwapEMAWeights: ("_ema_weights_in_model",),
    _builtin.TensorBoard: ("_global_train_batch", "_global_test_batch"),
}
_TRAIN_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, deque)}
_TEST_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


class LateParams(Mapping[str, int]):
    """Keras's `params` while rows are still arriving. To read "steps" waits for them all."""

    def __init__(self, known: Mapping[str, int], steps: Callable[[], int]) -> None:
        self._known, self._steps = known, steps

    def __getitem__(self, name: str) -> int:
        return self._steps() if name == "steps" else self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._known, "steps"])

    def __len__(self) -> int:
        return len(self._known) + 1


class Callbacks:
    """All workers run them on the same logs. Only the chief runs those that write files."""

    def __init__(
        self, given: Sequence[Any], model: Any, is_chief: bool, params: Mapping[str, int]
    ) -> None:
        self.exist = bool(given)
        self.watch_epoch_starts = any(_overrides(each, ("on_epoch_begin",)) for each in given)
        self.watch_batches = watches_batches(given)
        self.watch_test_batches = any(_overrides(each, _TEST_HOOKS) for each in given)
        self._given = given
        self._at_first: dict[str, dict[str, Any]] = {}
        running = [each for each in given if is_chief or not isinstance(each, CHIEF_ONLY)]
        self.hooks = _builtin.CallbackList(running, add_history=True, model=model)
        self.hooks.set_params(params)
        keras_internals.run_hooks_in_turn(self.hooks)

    def begin(self, saved: dict[str, Any] | None) -> None:
        self.hooks.on_train_begin()
        self._at_first = {key: _attributes(each) for key, each in self._users().items()}
        self._restore_users(saved or {})
        for key, (callback, names) in self._stateful().items():
            if callback in self.hooks.callbacks:
                require_attributes(callback, *names)
            vars(callback).update(own := (saved or {}).get(key, {}))
            if own.get("best_weights"):
                # A checkpoint holds a scalar weight, such as Normalization's count, as a number.
                callback.best_weights = [*map(np.asarray, own["best_weights"])]

    def begin_epoch(self, epoch: int, again: bool) -> None:
        """`again` is for an epoch that was interrupted, which a callback must not count twice."""
        before = self.state() if again else {}
        self.hooks.on_epoch_begin(epoch)
        self._restore_users(before)

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
        """The logs with what the callbacks added, as plain values."""
        for callback in self.hooks.callbacks:
            callback.on_epoch_end(epoch, logs)
        return {name: np.asarray(value).tolist() for name, value in logs.items()}

    def state(self) -> dict[str, Any]:
        found = {
            key: {name: vars(callback)[name] for name in names if name in vars(callback)}
            for key, (callback, names) in self._stateful().items()
        }
        for key, callback in self._users().items():
            first, now = self._at_first[key], _attributes(callback)
            changed = [n for n in now if n not in first or digest(now[n]) != digest(first[n])]
            found[key] = {name: now[name] for name in changed}
        return found

    def _users(self) -> dict[str, Any]:
        own, counts = {}, Counter[str]()
        for callback in (each for each in self.hooks.callbacks if is_users(type(each))):
            counts[name := type(callback).__name__] += 1
            own[f"own {name} {counts[name]}"] = callback
        return own

    def _restore_users(self, saved: dict[str, Any]) -> None:
        for key, callback in self._users().items():
            for name, value in saved.get(key, {}).items():
                vars(callback)[name] = _decoded(value, vars(callback).get(name))

    def _stateful(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        """Keyed so that the state still fits when other callbacks are added or removed."""
        found = {}
        for kind, names in _KEPT_STATE.items():
            for number, callback in enumerate(c for c in self._given if isinstance(c, kind)):
                found[f"{kind.__name__} {number} {getattr(callback, 'monitor', '')}"] = (
                    callback,
                    names,
                )
        return found


def watches_batches(callbacks: Sequence[Any]) -> bool:
    return any(_overrides(each, _TRAIN_HOOKS) for each in callbacks)


def _overrides(callback: Any, hooks: Sequence[str]) -> bool:
    on_batches = hooks in (_TRAIN_HOOKS, _TEST_HOOKS)
    # By default these do nothing in their batch hooks that needs every batch. `fit` ends on a NaN.
    frequency = getattr(callback, "save_freq", getattr(callback, "update_freq", "epoch"))
    is_idle = frequency == "epoch" and not getattr(callback, "_should_trace", False)
    idle = (kind for kind in (*_WRITERS, _builtin.TerminateOnNaN) if isinstance(callback, kind))
    base = next(idle, _builtin.Callback) if is_idle and on_batches else _builtin.Callback
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(base, hook)
        for hook in hooks
    )


def _attributes(callback: Any) -> dict[str, Any]:
    found = {}
    for name, value in vars(callback).items():
        with contextlib.suppress(TypeError, RecursionError):
            found[name] = _encoded(value)
    return found


def _encoded(value: Any) -> Any:
    """A copy in what a checkpoint can hold, or TypeError."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        if (array := np.array(value)).dtype.kind in "biuf":
            return array
    elif isinstance(value, dict):
        return {"dict": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
    elif type(value) in _CONTAINERS.values():
        return {type(value).__name__: [*map(_encoded, value)]}
    raise TypeError(type(value))


def _decoded(value: Any, current: Any = None) -> Any:
    """A `defaultdict` or a bounded `deque` stays one, if `current` is that."""
    if not isinstance(value, dict):
        return value[()] if isinstance(value, np.ndarray) else value
    ((kind, items),) = value.items()
    if kind == "dict":
        result = copy.copy(current) if isinstance(current, dict) else {}
        result.clear()
        result.update({_decoded(key): _decoded(item) for key, item in items})
        return result
    if kind == "deque":
        return deque(map(_decoded, items), getattr(current, "maxlen", None))
    return _CONTAINERS[kind](map(_decoded, items))

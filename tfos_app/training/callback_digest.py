"""A digest of driver callbacks, which leaves out whatever they change as they run."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tfos_app.training.code_digest import DATA_TYPES, Digester, short_hash
from tfos_app.training.users_code import (
    Instruction,
    instructions_of,
    is_users,
    methods_of,
    package_of,
)

_HOOKS = (FunctionType, MethodType, functools.partial)
_MUTABLE = (list, dict, set, np.ndarray)


def callbacks_digest(callbacks: Sequence[Any]) -> str | None:
    """Of their code and plain settings, and not of what they have seen so far."""
    changing = set[int | str]()
    for _ in range(2):  # the first pass finds what they may change
        parts = [_CallbackDigester(each, changing).whole() for each in callbacks]
    return short_hash(repr(parts).encode()) if parts else None


class _CallbackDigester(Digester):
    """A callback may be passed again after use, and may hold a study or a connection."""

    def __init__(self, callback: Any, changing: set[int | str]) -> None:
        """`changing` collects the ids of such containers, and the names of such attributes."""
        super().__init__(package_of(type(callback)), callback)
        self._callback, self._changing = callback, changing

    def whole(self) -> str:
        kind, own = type(self._callback), vars(self._callback)
        names = inspect.signature(kind.__init__).parameters
        given = {name: own.get(name, own.get(f"_{name}")) for name in names}
        if isinstance(given.get("min_delta"), int | float):
            given["min_delta"] = abs(given["min_delta"])  # which Keras may negate
        hooks = {name: value for name, value in own.items() if _is_users_hook(value)}
        written = (each for base in filter(is_users, kind.__mro__) for _, each in methods_of(base))
        methods = [MethodType(each, self._callback) for each in written]
        return self.of([kind, given | hooks, methods])

    def of(self, value: Any) -> str:
        self._changing.update(id(each) for each in _arguments(value) if isinstance(each, _MUTABLE))
        is_setting = isinstance(value, (*DATA_TYPES, *_HOOKS, np.generic, type, ModuleType))
        return super().of(value) if is_setting and id(value) not in self._changing else "state"

    def _body(self, code: CodeType, names: Mapping[str, Any], bound: Mapping[str, Any]) -> Any:
        assigned = (name for operation, name in instructions_of(code) if operation == "STORE_ATTR")
        self._changing.update(() if code.co_name == "__init__" else assigned)
        return super()._body(code, names, bound)

    def _read(self, value: Any, following: list[Instruction]) -> Any:
        if isinstance(value, _MUTABLE) and not _only_reads(value, following):
            self._changing.add(id(value))
        found = super()._read(value, following)
        match following:
            case [("LOAD_ATTR", name), *_] if name in self._changing or _has_methods(type(value)):
                return None
        return None if value is self._callback or id(value) in self._changing else found


def _arguments(function: Any) -> list[Any]:
    """Those that come with it. What it does to them is not followed."""
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values()]
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, FunctionType):
        return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return []


def _has_methods(kind: type) -> bool:
    return any(dict(methods_of(base)) for base in filter(is_users, kind.__mro__))


def _is_users_hook(value: Any) -> bool:
    """Keras stores functions of its own in a callback once that runs."""
    return isinstance(value, _HOOKS) and (not isinstance(value, FunctionType) or is_users(value))


def _only_reads(container: Any, following: list[Instruction]) -> bool:
    """Whether those plainly leave the container, which was just loaded, as it is."""
    match following:
        case [("LOAD_CONST", _), ("BINARY_SUBSCR", _), *_] if isinstance(container, dict):
            return True  # that item is judged by itself
        case (
            [("GET_ITER" | "CONTAINS_OP", _), *_]
            | [("LOAD_ATTR", "get" | "items" | "keys" | "values"), *_]
            | [_, ("BINARY_SUBSCR", _), *_]
        ):
            items = container.values() if isinstance(container, dict) else container
            return not any(isinstance(item, _MUTABLE) for item in items)
    return False

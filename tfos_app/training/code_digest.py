"""A digest of what the user's code does, to tell an edited program from the one that made a run.

It covers a function's instructions, and the values and functions that they read: `args.scale`
counts, and the rest of `args` does not. Comments, docstrings, line numbers, files and the names of
local variables do not count. Code of installed libraries counts by its name alone. Digests from two
minor releases of Python cannot be compared.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import inspect
import random
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_app.models import vocabularies
from tfos_app.models.keras_internals import config_of, layers_of
from tfos_app.models.tf_internals import known_keys_of
from tfos_app.training.users_code import (
    FRAMEWORKS,
    Instruction,
    attributes_read,
    instructions_of,
    is_code,
    is_installed,
    is_users,
    may_be_users,
    methods_of,
    package_of,
    stored_attribute,
    unwrapped,
)

_PLAIN = (str, bytes, int, float, complex, bool, type(None), type(...), range, slice, np.dtype)
DATA_TYPES = (*_PLAIN, list, tuple, dict, set, frozenset, np.ndarray)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# These vary between processes, or follow from the data.
_NOT_SETTINGS = {"name", "vocabulary", "idf_weights", "bin_boundaries"}
_DEEPEST = 40
_MISSING = object()


def digest(value: Any, with_state: bool = False) -> str:
    """`with_state` counts what its layers, variables and tables hold: for those outside a model."""
    home = package_of(value if is_code(value) else type(value))
    return Digester(home, with_state=with_state).of(value)


def method_digests(instance: Any) -> Iterator[tuple[str, str]]:
    """The name and the digest of each method that the user wrote, as it runs on `instance`."""
    for kind in filter(is_users, type(instance).__mro__):
        for name, method in methods_of(kind):
            digester = Digester(package_of(kind), instance)
            yield f"{kind.__name__}.{name}", digester.of(MethodType(method, instance))


class Digester:
    def __init__(self, home: str, instance: Any = _MISSING, with_state: bool = False) -> None:
        """`home` is the package to follow even if installed. `instance` counts only in parts."""
        self._home, self._with_state = home, with_state
        self._depth = 0
        # Each value is kept with its digest, so that its id is not used again.
        self._known: dict[int, tuple[Any, str]] = {id(instance): (instance, "self")}

    def of(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._known and self._depth < _DEEPEST:
            self._known[id(value)] = (value, "a cycle")
            self._depth += 1
            text = repr(self._parts(unwrapped(value)))
            self._depth -= 1
            self._known[id(value)] = (value, short_hash(text.encode(errors="backslashreplace")))
        return self._known.get(id(value), (None, "too deep"))[1]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            content = (
                self.of(value.tolist()) if value.dtype.hasobject else short_hash(value.tobytes())
            )
            return value.dtype.name, value.shape, content
        if isinstance(value, Mapping):
            return sorted((self.of(key), self.of(item)) for key, item in value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self.of, value))
        if isinstance(value, list | tuple):
            return [*map(self.of, value)]
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, MethodType):
            return self._method(value)
        if "__wrapped__" in _vars(value) and not self._follows(
            value if is_code(value) else type(value)
        ):
            return self.of(value.__wrapped__)  # inside a library's decorator
        return self._code(value) if is_code(value) else self._instance(value)

    def _code(self, code: Any) -> Any:
        if not self._follows(code):
            return package_of(code), code.__name__
        if isinstance(code, FunctionType):
            return self._function(code, _MISSING)
        constants = {
            n: v for n, v in vars(code).items() if isinstance(v, DATA_TYPES) and n[-1] != "_"
        }
        return self.of(code.__bases__), self.of(dict(methods_of(code)) | constants)

    def _method(self, method: MethodType) -> Any:
        function = unwrapped(method.__func__)
        if isinstance(function, FunctionType) and self._follows(function):
            return self._function(function, method.__self__)
        return self.of(function), self.of(method.__self__)

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, functools.partial):
            return self.of((value.func, value.args, value.keywords))
        if kind.__name__ == "EagerTensor":
            return self.of(value.numpy())
        if isinstance(value, _GENERATORS):
            return self.of(kind)
        if any(package_of(base) in FRAMEWORKS for base in kind.__mro__):
            state = [self.of(held)] if self._with_state and (held := _state_of(value)) else []
            return self.of(kind), self.of(settings_of(value)), *state
        try:
            special = copyreg.dispatch_table.get(kind)
            reduced = special(value) if special else value.__reduce_ex__(4)
        except Exception:
            return self.of(kind)  # a lock, a file or a connection
        if isinstance(reduced, str):
            return reduced
        return [self.of([*part] if isinstance(part, Iterator) else part) for part in reduced]

    def _function(self, function: FunctionType, instance: Any) -> Any:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        bound = {name: _content(cell) for name, cell in cells if name != "__class__"}
        bound |= dict.fromkeys(code.co_varnames[: min(1, code.co_argcount)], instance)
        defaults = self.of(function.__defaults__), self.of(function.__kwdefaults__)
        return defaults, self._body(code, function.__globals__, bound)

    def _body(self, code: CodeType, names: Mapping[str, Any], bound: Mapping[str, Any]) -> Any:
        instructions, parts = instructions_of(code), []
        bound = {**bound, **self._imports(instructions, names)}
        numbers: dict[str, int] = {}
        for n, (operation, argument) in enumerate(instructions):
            source = _MISSING
            if isinstance(argument, CodeType):
                inherited = {name: bound[name] for name in argument.co_freevars if name in bound}
                argument = self._body(argument, names, inherited)
            elif operation == "LOAD_CONST":
                argument = self.of(argument)
            elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                source = names.get(argument, _MISSING)
            elif dis.opmap.get(operation) in (*dis.haslocal, *dis.hasfree):
                if operation.startswith("LOAD_") and operation != "LOAD_CLOSURE":
                    source = bound.get(argument, _MISSING)
                argument = numbers.setdefault(argument, len(numbers))
            if source is not _MISSING:
                argument = self.of(self._read(source, instructions[n + 1 : n + _DEEPEST]))
            parts.append((operation, argument))
        return parts

    def _imports(self, instructions: list[Instruction], names: Mapping[str, Any]) -> dict[str, Any]:
        """What a function imports from the user's own modules, by its local name."""
        found, module, value = {}, _MISSING, _MISSING
        for n, (operation, name) in enumerate(instructions):
            if operation == "IMPORT_NAME":
                level, wanted = instructions[n - 2][1], instructions[n - 1][1]
                module = value = _MISSING
                with contextlib.suppress(ImportError, ValueError):
                    if level or self._is_own_package(name.partition(".")[0]):
                        module = value = __import__(name, names, None, wanted, level)
            elif operation == "IMPORT_FROM":
                value = getattr(module, name, _MISSING)
            elif operation.startswith("STORE_") and value is not _MISSING:
                found[name], value = value, _MISSING
        return found

    def _read(self, value: Any, following: list[Instruction]) -> Any:
        """What a chain such as `config.sizes["hidden"]` comes to, as far as that is plain."""
        match following:
            case [("STORE_ATTR", _), *_]:
                return None
            case [("LOAD_CONST", key), ("BINARY_SUBSCR", _), *rest] if isinstance(value, dict):
                return self._read(value.get(key), rest)
            case [("LOAD_ATTR", "get"), ("LOAD_CONST", key), *_] if isinstance(value, dict):
                return value.get(key)
            case [("LOAD_ATTR", name), *rest] if isinstance(value, ModuleType):
                is_followed = self._follows(value) and name in vars(value)
                return self._read(vars(value)[name], rest) if is_followed else value
            case [("LOAD_ATTR", name), *rest]:
                found = stored_attribute(value, name, _MISSING)
                is_bound = hasattr(type(found), "__get__") and found is not _vars(value).get(name)
                if found is not _MISSING and not is_bound:
                    return self._read(found, rest)
        return value

    def _follows(self, code: Any) -> bool:
        return self._is_own_package(package_of(code))

    def _is_own_package(self, package: str) -> bool:
        return may_be_users(package) and (package == self._home or not is_installed(package))


def _is_stock(value: Any) -> bool:
    """One of Keras's own, whose config holds no other layers."""
    return hasattr(value, "get_config") and not (is_users(type(value)) or hasattr(value, "layers"))


def settings_of(value: Any) -> dict[str, Any]:
    """The plain arguments of a Keras object, but for defaults, of which a release may add some."""
    if not _is_stock(value):
        return {}
    parameters = inspect.signature(type(value).__init__).parameters
    config = {n: tuple(v) if isinstance(v, list) else v for n, v in config_of(value).items()}
    if isinstance(generator := _vars(value).get("generator"), keras.random.SeedGenerator):
        config["seed"] = generator.get_config()["seed"]  # RandomCrop draws one if it has none
    return {
        name: setting
        for name, setting in config.items()
        if name in parameters.keys() - _NOT_SETTINGS
        and isinstance(setting, str | int | float | tuple)
        and setting != parameters[name].default
    }


def _state_of(value: Any) -> list[Any]:
    if isinstance(value, tf.Variable | keras.Variable):
        return [value.numpy()]
    if isinstance(value, tf.lookup.StaticVocabularyTable):
        return [value.size(), known_keys_of(value)]
    is_resource = isinstance(value, tf.saved_model.experimental.TrackableResource)
    if is_resource and hasattr(value, "export"):  # a lookup table
        return sorted(zip(*(each.numpy().tolist() for each in value.export()), strict=True))
    if isinstance(value, keras.Layer):
        return [vocabularies.of_all(value), value.weights, *map(_own_parts, layers_of(value))]
    return [*value.variables] if isinstance(value, tf.Module) else []


def _own_parts(layer: Any) -> list[Any]:
    is_lambda = isinstance(layer, keras.layers.Lambda)
    names = {"function", "arguments"} if is_lambda else attributes_read(type(layer))
    return [type(layer), settings_of(layer), {n: v for n, v in vars(layer).items() if n in names}]


def _vars(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def short_hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()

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
import importlib.util
import inspect
import random
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_app.models import vocabularies
from tfos_app.models.keras_internals import config_of, layers_of
from tfos_app.models.tf_internals import known_keys_of

_FRAMEWORKS = ("keras", "tensorflow", "tfos_app")
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_PLAIN = (str, bytes, int, float, complex, bool, type(None), type(...), range, slice, np.dtype)
_DATA = (*_PLAIN, list, tuple, dict, set, frozenset, np.ndarray)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# These vary between processes, or follow from the data.
_NOT_SETTINGS = {"name", "vocabulary", "idf_weights", "bin_boundaries"}
_SET_BY_KERAS = {"built", "compiled", "loss", "name", "optimizer"}
_HOOKS = (FunctionType, MethodType, functools.partial)
_MUTABLE = (list, dict, set, np.ndarray)
_DEEPEST = 40
_MISSING = object()

# These depend on the lines, or on whether a name was imported in the same notebook cell.
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME"}
_ALIASES = {"LOAD_METHOD": "LOAD_ATTR"}
_CLASS_NOTES = {"__doc__", "__module__", "__qualname__", "__firstlineno__"}
# Keras calls these to save a model, and they often read all of its settings.
_NOT_TRAINING = {"get_config", "from_config", "__repr__", "__str__"}

Instruction = tuple[str, Any]


def digest(value: Any, with_state: bool = False) -> str:
    """`with_state` counts what its layers, variables and tables hold: for those outside a model."""
    home = _package_of(value if _is_code(value) else type(value))
    return _Digester(home, with_state=with_state).of(value)


def attributes_read(kind: type) -> set[str]:
    """A few too many: every name in the methods that the user wrote, but for `compile`'s."""
    read, compiled = set[str](), set[str]()
    for base in filter(is_users, kind.__mro__):
        for name, method in _methods(base):
            codes = [method.__code__] if name != "__init__" else []
            for code in codes:
                codes += filter(inspect.iscode, code.co_consts)
                (compiled if name == "compile" else read).update(code.co_names)
    return read - compiled - _SET_BY_KERAS


def method_digests(instance: Any) -> Iterator[tuple[str, str]]:
    """The name and the digest of each method that the user wrote, as it runs on `instance`."""
    for kind in filter(is_users, type(instance).__mro__):
        for name, method in _methods(kind):
            digester = _Digester(_package_of(kind), instance)
            yield f"{kind.__name__}.{name}", digester.of(MethodType(method, instance))


def callbacks_digest(callbacks: Sequence[Any]) -> str | None:
    """Of their code and plain settings, and not of what they have seen so far."""
    changing = set[int | str]()
    for _ in range(2):  # the first pass finds what they may change
        parts = [_CallbackDigester(each, changing).whole() for each in callbacks]
    return _hash(repr(parts).encode()) if parts else None


def is_users(code: Any) -> bool:
    """Whether a function or a class is from none of the frameworks, nor from Python itself."""
    return _may_be_users(_package_of(code))


def forget_users_modules(spared: Iterable[str]) -> None:
    """Packages that are plain Python, and not installed, run afresh when they are next imported."""
    kept = {name.partition(".")[0] for name in spared}
    for name, module in [*sys.modules.items()]:
        file = _stored(module, "__file__", None)
        is_namespace = file is None and _stored(module, "__path__", None) is not None
        if not is_namespace and (str(file).startswith(_INSTALLED) or not str(file).endswith(".py")):
            kept.add(name.partition(".")[0])
    for name in [name for name in sys.modules if name.partition(".")[0] not in kept]:
        del sys.modules[name]


def unwrapped(value: Any) -> Any:
    """Without the wrappers of `tf.function`, of Keras and of `functools`."""
    while _stored(value, "__wrapped__", None) is not None and not (
        isinstance(value, type) or is_users(value if _is_code(value) else type(value))
    ):
        value = value.__wrapped__
    return value


class _Digester:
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
            self._known[id(value)] = (value, _hash(text.encode(errors="backslashreplace")))
        return self._known.get(id(value), (None, "too deep"))[1]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            content = self.of(value.tolist()) if value.dtype.hasobject else _hash(value.tobytes())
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
            value if _is_code(value) else type(value)
        ):
            return self.of(value.__wrapped__)  # inside a library's decorator
        return self._code(value) if _is_code(value) else self._instance(value)

    def _code(self, code: Any) -> Any:
        if not self._follows(code):
            return _package_of(code), code.__name__
        if isinstance(code, FunctionType):
            return self._function(code, _MISSING)
        constants = {n: v for n, v in vars(code).items() if isinstance(v, _DATA) and n[-1] != "_"}
        return self.of(code.__bases__), self.of(dict(_methods(code)) | constants)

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
        if any(_package_of(base) in _FRAMEWORKS for base in kind.__mro__):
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
        instructions, parts = _instructions(code), []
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
                found = _stored(value, name, _MISSING)
                is_bound = hasattr(type(found), "__get__") and found is not _vars(value).get(name)
                if found is not _MISSING and not is_bound:
                    return self._read(found, rest)
        return value

    def _follows(self, code: Any) -> bool:
        return self._is_own_package(_package_of(code))

    def _is_own_package(self, package: str) -> bool:
        return _may_be_users(package) and (package == self._home or not _is_installed(package))


class _CallbackDigester(_Digester):
    """A callback may be passed again after use, and may hold a study or a connection."""

    def __init__(self, callback: Any, changing: set[int | str]) -> None:
        """`changing` collects the ids of such containers, and the names of such attributes."""
        super().__init__(_package_of(type(callback)), callback)
        self._callback, self._changing = callback, changing

    def whole(self) -> str:
        kind, own = type(self._callback), vars(self._callback)
        names = inspect.signature(kind.__init__).parameters
        given = {name: own.get(name, own.get(f"_{name}")) for name in names}
        if isinstance(given.get("min_delta"), int | float):
            given["min_delta"] = abs(given["min_delta"])  # which Keras may negate
        hooks = {name: value for name, value in own.items() if _is_users_hook(value)}
        written = (each for base in filter(is_users, kind.__mro__) for _, each in _methods(base))
        methods = [MethodType(each, self._callback) for each in written]
        return self.of([kind, given | hooks, methods])

    def of(self, value: Any) -> str:
        self._changing.update(id(each) for each in _arguments(value) if isinstance(each, _MUTABLE))
        is_setting = isinstance(value, (*_DATA, *_HOOKS, np.generic, type, ModuleType))
        return super().of(value) if is_setting and id(value) not in self._changing else "state"

    def _body(self, code: CodeType, names: Mapping[str, Any], bound: Mapping[str, Any]) -> Any:
        assigned = (name for operation, name in _instructions(code) if operation == "STORE_ATTR")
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
    return any(dict(_methods(base)) for base in filter(is_users, kind.__mro__))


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


@functools.cache
def _is_installed(package: str) -> bool:
    # A function that was pickled whole may name a module that is not here, or that is another.
    with contextlib.suppress(ImportError, ValueError):
        if package != "__main__" and (spec := importlib.util.find_spec(package)):
            places = [spec.origin or "", *(spec.submodule_search_locations or ())]
            return any(place.startswith(_INSTALLED) for place in places)
    return False


def _may_be_users(package: str) -> bool:
    return package not in _FRAMEWORKS and package not in sys.stdlib_module_names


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


def _instructions(code: CodeType) -> list[Instruction]:
    """With each jump as a count of instructions."""
    kept: list[Instruction] = []
    places, jumps = {}, []
    for each in dis.get_instructions(code):
        places[each.offset] = len(kept)
        if each.opcode in dis.hasjrel:
            jumps.append(len(kept))
        if each.opname == "STORE_NAME" and each.argval in _CLASS_NOTES:
            kept.pop()
        elif each.opname.count("_FAST") == 2:
            # Python 3.13 joins two instructions that are on one line.
            first, second, _ = each.opname.split("_FAST")
            kept += zip((f"{first}_FAST", f"{second[1:]}_FAST"), each.argval, strict=True)
        elif each.opname == "LOAD_FAST" and each.argval in (*code.co_cellvars, *code.co_freevars):
            kept.append(("LOAD_CLOSURE", each.argval))  # as it was called before Python 3.13
        elif each.opname == "KW_NAMES":
            kept.append((each.opname, code.co_consts[each.arg or 0]))
        elif each.opname not in _LAYOUT:
            kept.append((_ALIASES.get(each.opname, each.opname), each.argval))
    for n in jumps:
        kept[n] = (kept[n][0], places[kept[n][1]])
    return kept


def _methods(kind: type) -> Iterable[tuple[str, FunctionType]]:
    for name, member in vars(kind).items():
        function = unwrapped(member.fget if isinstance(member, property) else member)
        # Keras and dataclasses add methods of their own to a class.
        is_written = isinstance(function, FunctionType) and is_users(function)
        if is_written and name not in _NOT_TRAINING:
            yield name, function


def _stored(value: Any, name: str, default: Any) -> Any:
    """An attribute, without running a property."""
    try:
        return inspect.getattr_static(value, name, default)
    except TypeError:
        # TensorFlow wraps a layer's dicts and tuples, and wrapt before 2.2 hides their `__dict__`.
        return inspect.getattr_static(type(value), name, default)


def _is_code(value: Any) -> bool:
    return isinstance(value, type | FunctionType)


def _package_of(code: Any) -> str:
    # A wrapper takes the `__module__` of what it wraps.
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__")).partition(".")[0]
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__).partition(".")[0]


def _vars(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()

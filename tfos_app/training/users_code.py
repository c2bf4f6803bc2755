"""Which code is the user's own, and what it consists of. Looking at it runs none of it."""

import contextlib
import dis
import functools
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

FRAMEWORKS = ("keras", "tensorflow", "tfos_app")
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_SET_BY_KERAS = {"built", "compiled", "loss", "name", "optimizer"}

# These depend on the lines, or on whether a name was imported in the same notebook cell.
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME"}
_ALIASES = {"LOAD_METHOD": "LOAD_ATTR"}
_CLASS_NOTES = {"__doc__", "__module__", "__qualname__", "__firstlineno__"}
# Keras calls these to save a model, and they often read all of its settings.
_NOT_TRAINING = {"get_config", "from_config", "__repr__", "__str__"}

Instruction = tuple[str, Any]


def attributes_read(kind: type) -> set[str]:
    """A few too many: every name in the methods that the user wrote, but for `compile`'s."""
    read, compiled = set[str](), set[str]()
    for base in filter(is_users, kind.__mro__):
        for name, method in methods_of(base):
            codes = [method.__code__] if name != "__init__" else []
            for code in codes:
                codes += filter(inspect.iscode, code.co_consts)
                (compiled if name == "compile" else read).update(code.co_names)
    return read - compiled - _SET_BY_KERAS


def is_users(code: Any) -> bool:
    """Whether a function or a class is from none of the frameworks, nor from Python itself."""
    return may_be_users(package_of(code))


def forget_users_modules(spared: Iterable[str]) -> None:
    """Packages that are plain Python, and not installed, run afresh when they are next imported."""
    kept = {name.partition(".")[0] for name in spared}
    for name, module in [*sys.modules.items()]:
        file = stored_attribute(module, "__file__", None)
        is_namespace = file is None and stored_attribute(module, "__path__", None) is not None
        if not is_namespace and (str(file).startswith(_INSTALLED) or not str(file).endswith(".py")):
            kept.add(name.partition(".")[0])
    for name in [name for name in sys.modules if name.partition(".")[0] not in kept]:
        del sys.modules[name]


def unwrapped(value: Any) -> Any:
    """Without the wrappers of `tf.function`, of Keras and of `functools`."""
    while stored_attribute(value, "__wrapped__", None) is not None and not (
        isinstance(value, type) or is_users(value if is_code(value) else type(value))
    ):
        value = value.__wrapped__
    return value


@functools.cache
def is_installed(package: str) -> bool:
    # A function that was pickled whole may name a module that is not here, or that is another.
    with contextlib.suppress(ImportError, ValueError):
        if package != "__main__" and (spec := importlib.util.find_spec(package)):
            places = [spec.origin or "", *(spec.submodule_search_locations or ())]
            return any(place.startswith(_INSTALLED) for place in places)
    return False


def may_be_users(package: str) -> bool:
    return package not in FRAMEWORKS and package not in sys.stdlib_module_names


def instructions_of(code: CodeType) -> list[Instruction]:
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


def methods_of(kind: type) -> Iterable[tuple[str, FunctionType]]:
    for name, member in vars(kind).items():
        function = unwrapped(member.fget if isinstance(member, property) else member)
        # Keras and dataclasses add methods of their own to a class.
        is_written = isinstance(function, FunctionType) and is_users(function)
        if is_written and name not in _NOT_TRAINING:
            yield name, function


def stored_attribute(value: Any, name: str, default: Any) -> Any:
    """An attribute, without running a property."""
    try:
        return inspect.getattr_static(value, name, default)
    except TypeError:
        # TensorFlow wraps a layer's dicts and tuples, and wrapt before 2.2 hides their `__dict__`.
        return inspect.getattr_static(type(value), name, default)


def is_code(value: Any) -> bool:
    return isinstance(value, type | FunctionType)


def package_of(code: Any) -> str:
    # A wrapper takes the `__module__` of what it wraps.
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__")).partition(".")[0]
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__).partition(".")[0]

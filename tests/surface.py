"""The public surface as a page. Run as a module, it rewrites docs/reference.md."""

import contextlib
import importlib
import inspect
import re

import typer

import tfos_app
from tests.commands import ROOT
from tfos_app import compat
from tfos_app.cli import app

PAGE = ROOT / "docs" / "reference.md"
# Users get these, and never make them.
RETURNED = ("Context", "FitResult", "RunResult", "SyncResult", "TFCluster")
INTRODUCTION = """# Reference

These names and commands are the whole public surface, and keep working in later releases. Every
other module and name is private, also `tfos_app.mnist`, which serves the example jobs. The
[manual](README.md) explains them.
"""


def signature(value):
    found = inspect.signature(value)
    parameters = [p for p in found.parameters.values() if p.name not in ("self", "cls")]
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("tfos_app")


def members(kind):
    """Methods with their arguments, and then the other attributes. Params imply their accessors."""
    bases = [base for base in kind.__mro__ if is_ours(base)]
    names = {n for base in bases for n in [*vars(base), *vars(base).get("__annotations__", ())]}
    with contextlib.suppress(OSError, TypeError):
        assignments = re.findall(
            r"^ +(self\..*?)(?::.*)? = ", inspect.getsource(kind.__init__), re.M
        )
        names |= set(re.findall(r"self\.(\w+)", " ".join(assignments)))
    values = {n: inspect.getattr_static(kind, n, None) for n in sorted(names) if n[0] != "_"}
    values = {n: v for n, v in values.items() if "accessors" not in getattr(v, "__qualname__", "")}
    methods = {n: signature(getattr(kind, n)) for n, v in values.items() if inspect.isroutine(v)}
    arguments = () if kind.__name__ in RETURNED else inspect.signature(kind.__init__).parameters
    others = [name for name in values if name not in methods and name not in arguments]
    return [*(name + text for name, text in methods.items()), *others]


def entries(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        is_made_by_users = name not in RETURNED
        if not inspect.isclass(value):
            yield f"- `{prefix}{name}{signature(value) if callable(value) else ''}`"
            continue
        shows_arguments = is_made_by_users and inspect.isfunction(value.__init__)
        head = f"- `{prefix}{name}{signature(value.__init__) if shows_arguments else ''}`"
        listed = members(value)
        yield head + (": " + ", ".join(f"`{each}`" for each in listed) if listed else "")


def commands(command, words):
    if children := getattr(command, "commands", None):
        for name in sorted(children):
            yield from commands(children[name], f"{words} {name}")
        return
    names = ["/".join(p.opts) if p.opts[0][0] == "-" else p.name.upper() for p in command.params]
    purpose = " ".join(command.help.split("\n\n")[0].split())
    yield f"| `{words}` | {purpose} | {', '.join(f'`{name}`' for name in names)} |"


def page():
    modules = {n: importlib.import_module(f"tfos_app.compat.{n}") for n in compat.__all__}
    sections = [
        ["## `tfos_app`", "", *entries(tfos_app)],
        ["## `tfos_app.compat`", "", *(e for n, m in modules.items() for e in entries(m, f"{n}."))],
        [
            *("## Commands", "", "`--help` describes each option.", ""),
            *("| Command | Purpose | Arguments |", "|---|---|---|"),
            *commands(typer.main.get_command(app), "tfos"),
        ],
    ]
    return "\n".join([INTRODUCTION, *("\n".join(lines) + "\n" for lines in sections)])


if __name__ == "__main__":
    PAGE.write_text(page())

"""The public API is a promise: docs/api.md may gain entries, but a program that used one must work.

After a change to the API or its docstrings, run `python -m tests.test_api > docs/api.md`.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import textwrap
import typing
from pathlib import Path

import typer

import sandbox
from sandbox._cli import app

DOCS = Path(__file__).parent.parent / "docs"
MODULES = [
    "sandbox",
    "sandbox.faults",
    "sandbox.scoring",
    "sandbox.scoring.checks",
    "sandbox.suite",
    "sandbox.worlds",
]


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            yield f"{module.__name__}.{name}", thing
            for member in dir(thing) if inspect.isclass(thing) else ():
                home = next(cls for cls in thing.__mro__ if member in vars(cls))
                if not member.startswith("_") and home.__module__.startswith("sandbox"):
                    yield f"{module.__name__}.{name}.{member}", getattr(thing, member)


def signature(thing):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if not parameter.name.startswith("_")
    ]
    text = re.sub(r"<[^>]*>", "...", str(inspect.Signature(bare)))
    if options := typing.get_args(getattr(thing, "__annotations__", {}).get("options")):
        text = text.replace("**options", f"**{{{', '.join(options[0].__annotations__)}}}")
    return text


def entry(name, thing):
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        name += f"({thing.__base__.__name__})"
    elif callable(thing):
        name += re.sub(r"\(self(, /)?(, )?", "(", signature(thing))
    documented = callable(thing) or isinstance(thing, property)
    text = inspect.getdoc(thing) if documented else ""
    return f"- `{name}`" + (f"\n\n{textwrap.indent(text, '  ')}\n" if text else "")


def reference():
    yield "# API reference\n\nEvery public name. Anything else is private, and may change."
    section = None
    for name, thing in public_names():
        module = max((module for module in MODULES if name.startswith(f"{module}.")), key=len)
        if module != section:
            yield f"\n## {(section := module)}\n"
        if not (inspect.ismodule(thing) or inspect.ismemberdescriptor(thing)):
            yield entry(name.removeprefix(f"{module}."), thing)
    yield "\n## The command line\n\n`sandbox COMMAND --help` explains each option.\n"
    for name, command in typer.main.get_command(app).commands.items():
        options = (word for each in command.params for word in each.opts + each.secondary_opts)
        yield f"- `sandbox {name} {' '.join(options)}`"


def page():
    return re.sub(r"\n{3,}", "\n\n", "\n".join(reference())) + "\n"


def test_the_reference_has_the_public_names_and_signatures():
    assert page() == (DOCS / "api.md").read_text(encoding="utf-8")


def test_every_name_in_the_manual_is_public():
    public = {name for name, _ in public_names()}
    homes = {
        "box": "sandbox.Sandbox",
        "faults": "sandbox.faults",
        "checks": "sandbox.scoring.checks",
    }
    text = " ".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    used = {f"{homes[a]}.{b}" for a, b in re.findall(r"\b(box|faults|checks)\.(?!md)(\w+)", text)}
    for module, names in re.findall(r"^from (sandbox[\w.]*) import (.*)", text, re.M):
        used |= {f"{module}.{name}" for name in names.split(", ")}
    assert used - public == set()


def test_every_other_module_is_private():
    modules = (found.name for found in pkgutil.walk_packages(sandbox.__path__, "sandbox."))
    assert sorted(name for name in modules if "._" not in name) == MODULES[1:]


def test_every_public_name_has_a_docstring():
    def lacks_one(thing):
        if dataclasses.is_dataclass(thing):
            return thing.__doc__.startswith(f"{thing.__name__}(")  # the one that it is given
        documentable = callable(thing) or inspect.ismodule(thing) or isinstance(thing, property)
        return documentable and not thing.__doc__

    assert [name for name, thing in public_names() if lacks_one(thing)] == []


def loaded_by(statement):
    code = f"import sys; old = set(sys.modules); {statement}; print(*set(sys.modules) - old)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_the_core_is_loaded_only_by_code_that_uses_it():
    assert "sandbox._core" not in loaded_by("import sandbox.scoring; sandbox.CassetteMiss")
    assert "sandbox._core" in loaded_by("import sandbox; sandbox.faults.empty; sandbox.Sandbox")


def test_help_and_completion_see_the_names_that_load_on_demand():
    assert set(sandbox.__all__) <= set(dir(sandbox))


def test_importing_the_package_loads_no_driver_http_library_framework_or_pytest():
    packages = {name.partition(".")[0] for name in loaded_by("from sandbox import *")}
    assert packages - sys.stdlib_module_names <= {"sandbox", "msgspec", "typing_extensions"}
    assert not packages & {"asyncio", "http", "sqlite3"}


if __name__ == "__main__":
    print(page(), end="")

"""The public API is a promise: api.txt may gain lines, but never lose or change one.

After adding to the API, run `python -m tests.test_api > tests/api.txt`.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import typing
from pathlib import Path

import typer

import sandbox
from sandbox._cli import app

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


def api():
    for name, thing in public_names():
        if inspect.isclass(thing) and issubclass(thing, BaseException):
            yield f"{name} < {thing.__base__.__name__}"
        else:
            yield name + (signature(thing) if callable(thing) else "")
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield f"sandbox {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


def test_the_public_names_and_signatures_are_those_promised():
    assert list(api()) == Path(__file__).with_name("api.txt").read_text().splitlines()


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
    print(*api(), sep="\n")

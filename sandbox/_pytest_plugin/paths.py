"""Where a test's cassette lies, and which cassettes have no test any more."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import pytest

from sandbox._calls import matches

FOLDER = "cassettes"
_LONGEST = 80
# Lower case alone, as two names that differ in case are one file on macOS and Windows.
_PORTABLE = re.compile(rf"(?!(?:con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9_]{{1,{_LONGEST}}}")


def root_of(item: pytest.Item) -> Path:
    """With no configuration file, pytest's root follows the working folder. Ours stays put."""
    if item.config.inipath is None:
        for folder in item.path.parents:
            if (folder / FOLDER).is_dir():
                return folder
    return item.config.rootpath


def name_of(item: pytest.Item) -> str:
    """`<module>/<test>`, distinct for each test and valid on any file system."""
    module = Path(os.path.relpath(item.path.with_suffix(""), root_of(item)))
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    folders = ["_up" if part == os.pardir else part for part in module.parts]
    return "/".join([*folders, _portable(".".join([*classes, item.name]))])


def own_cassette(item: pytest.Item) -> Path:
    return root_of(item) / FOLDER / f"{name_of(item)}.jsonl"


def _portable(name: str) -> str:
    if _PORTABLE.fullmatch(name):
        return name
    readable = re.sub(r"\W+", "-", name, flags=re.ASCII)[:_LONGEST].strip("-")
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{readable}-{digest[:10]}"


def may_be_of(cassette: Path, name: str) -> bool:
    """Whether it may be the own cassette of a test of that function or class."""
    words = re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")
    is_cut = len(cassette.stem) > _LONGEST and words[: _LONGEST // 4] in cassette.stem
    return is_cut or f"-{words}-" in f"-{cassette.stem}-"


def of_no_test(
    config: pytest.Config, root: Path, modules: Collection[Path]
) -> Iterator[tuple[Path, Path]]:
    """Tests' own cassettes, each after its module, that may be deleted if no test opened them.

    Their module was collected or is gone. Of any other, such as one that skipped, nothing is known.
    """
    for path in sorted((root / FOLDER).rglob("*.jsonl")):
        name = path.parent.relative_to(root / FOLDER)
        module = root / f"{name}.py"
        gone = _is_test_module(config, module) and not module.exists() and "_up" not in name.parts
        if "test" in path.stem.lower() and (gone or module in modules):
            yield module, path


def is_whole(config: pytest.Config) -> bool:
    """Whether the command line's paths leave out no test module."""
    if config.args_source == config.ArgsSource.TESTPATHS:
        return True
    given = [(config.invocation_params.dir / arg).resolve() for arg in config.args]
    given_all = all(any(map(path.resolve().is_relative_to, given)) for path in test_modules(config))
    return given_all and not any("::" in arg for arg in config.args)


def test_modules(config: pytest.Config) -> Iterator[Path]:
    """Those on disk, whether or not they were collected."""
    tops = [top for glob in config.getini("testpaths") for top in config.rootpath.glob(glob)]
    for top in tops or [config.rootpath]:
        for folder, inner, names in os.walk(top):
            inner[:] = [
                name
                for name in inner
                if not matches(name, *config.getini("norecursedirs"))
                and not Path(folder, name, "pyvenv.cfg").exists()
            ]
            yield from (Path(folder, name) for name in names if _is_test_module(config, Path(name)))


def _is_test_module(config: pytest.Config, path: Path) -> bool:
    return matches(path.name, *config.getini("python_files"))

"""Where a test's cassette lies."""

import hashlib
import os
import re
from pathlib import Path

import pytest

FOLDER = "cassettes"
LONGEST = 80
# Lower case alone, as two names that differ in case are one file on macOS and Windows.
_PORTABLE = re.compile(rf"(?!(?:con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9_]{{1,{LONGEST}}}")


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
    return "/".join([*folders, portable(".".join([*classes, item.name]))])


def own_cassette(item: pytest.Item) -> Path:
    return root_of(item) / FOLDER / f"{name_of(item)}.jsonl"


def identity(item: pytest.Item) -> str:
    """A test goes by its own cassette, whether or not it uses that."""
    return str(own_cassette(item).resolve())


def portable(name: str) -> str:
    if _PORTABLE.fullmatch(name):
        return name
    readable = re.sub(r"\W+", "-", name, flags=re.ASCII)[:LONGEST].strip("-")
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{readable}-{digest[:10]}"

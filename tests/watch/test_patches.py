import sys
import types
from unittest import mock

import pytest

from sandbox._watch.patches import Patches


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.size = len
    module.Bag = type("Bag", (list,), {})
    monkeypatch.setitem(sys.modules, "library", module)
    return module


@pytest.fixture
def patches():
    patches = Patches()
    hook = patches.on("library", "size", "Bag.count", "Bag.absent", "Absent.method")
    hook(lambda real, *args: ("hooked", real(*args)))
    return patches


def test_hooks_stay_until_the_last_block_ends(library, patches):
    with patches:
        with patches:
            assert library.Bag([1]).count(1) == ("hooked", 1)
        assert library.size("ab") == ("hooked", 2)
    assert library.size is len
    assert "count" not in vars(library.Bag)


def test_a_hooked_function_that_a_class_keeps_does_not_become_a_method(library, patches):
    with patches:
        keeper = type("Keeper", (), {"size": library.size})()
    assert keeper.size("ab") == ("hooked", 2)


def test_a_mock_is_left_alone(library, patches):
    with mock.patch("library.size") as size, patches:
        assert library.size is size


def test_a_patch_that_outlasts_the_block_is_kept_and_nothing_is_hooked_twice(library, patches):
    theirs = mock.patch("library.size", str)
    with patches:
        theirs.start()
    assert library.size is str
    with patches:
        assert library.size(1) == ("hooked", "1")
    theirs.stop()
    with patches:
        assert library.size("ab") == ("hooked", 2)
    assert library.size is len


def test_a_patch_that_ends_inside_the_block_is_not_brought_back(library, patches):
    theirs = mock.patch("library.size", str)
    theirs.start()
    with patches:
        theirs.stop()
    assert library.size is len


def test_a_module_that_is_first_imported_inside_the_block_is_hooked(tmp_path, monkeypatch, patches):
    (tmp_path / "library.py").write_text("size = len")
    monkeypatch.syspath_prepend(tmp_path)
    with patches:
        import library

        del sys.modules["library"]
        assert library.size("ab") == ("hooked", 2)
    assert library.size is len

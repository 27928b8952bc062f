import asyncio
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from unittest import mock

import pytest

from sandbox._watch.scope import Patches, Scope

scope = Scope()


def in_thread(fn):
    found = []
    thread = threading.Thread(target=lambda: found.append(fn()))
    thread.start()
    thread.join()
    return found[0]


def test_a_value_reaches_a_thread_and_the_threads_that_it_starts():
    with scope.entered("call"):
        assert in_thread(lambda: in_thread(scope.get)) == "call"
    assert scope.get() is None
    assert in_thread(scope.get) is None


def test_a_value_reaches_a_subclass_of_thread():
    found = []
    with scope.entered("call"):
        timer = threading.Timer(0, lambda: found.append(scope.get()))
        timer.start()
        timer.join()
    assert found == ["call"]


def test_a_value_reaches_a_pools_jobs_and_does_not_stick_to_its_worker():
    with ThreadPoolExecutor(1) as pool:
        for value in ("starts the worker", "finds it there"):
            with scope.entered(value):
                assert pool.submit(scope.get).result() == value
            assert pool.submit(scope.get).result() is None


def test_the_older_thread_pool_is_followed_too():
    with scope.entered("first"):
        pool = ThreadPool(1)
    with pool:
        with scope.entered("second"):
            assert pool.apply(scope.get) == pool.apply_async(func=scope.get).get() == "second"
            for each in (pool.map, pool.imap, pool.imap_unordered):
                assert list(each(lambda _: scope.get(), [1])) == ["second"]
        assert pool.apply(scope.get) is None


def test_tasks_that_overlap_each_keep_their_own_value():
    async def call(value):
        with scope.entered(value):
            await asyncio.sleep(0)
            return await asyncio.get_running_loop().run_in_executor(None, scope.get)

    async def both():
        return await asyncio.gather(call("a"), call("b"))

    assert asyncio.run(both()) == ["a", "b"]


def test_scopes_are_independent_and_none_hides_an_outer_value():
    other = Scope()
    with scope.entered(1), other.entered(2), scope.entered(None):
        assert in_thread(lambda: (scope.get(), other.get())) == (None, 2)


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

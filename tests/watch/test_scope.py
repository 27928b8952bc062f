import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

from sandbox._watch.scope import Scope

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

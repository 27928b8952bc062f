import datetime as dt
import gc
import importlib
import multiprocessing
import os
import platform
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path

import pytest

from sandbox import SandboxError, faults
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite
from sandbox.worlds import DirectoryWorld, ObjectWorld
from tests.suite import bank

pytestmark = pytest.mark.filterwarnings("ignore:faults.empty.. never fired")


def unreliable(case, box):
    box.inject("balance", faults.empty(), rate=0.3)
    return bank.erratic(case, box)


def everything(folder, executor):
    """What a record, a replay and both sweeps give, with `folder` as the working directory."""
    folder.mkdir()
    suite = bank.suite(unreliable, cassettes="cassettes", now=bank.NOW, fault_seed=7)
    with chdir(folder):
        return (
            suite.run(4, mode="record", executor=executor).trials,
            bank.contents(Path("cassettes")),
            suite.run(6, executor=executor).trials,
            suite.sweep([faults.error()], executor=executor, tries=4, ids="pay-30"),
            suite.sweep_budget(executor=executor, tries=4, ids="pay-30"),
        )


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    _, _, replayed, sweep, budget = found = everything(tmp_path_factory.mktemp("s") / "run", None)
    assert {trial.outcome for trial in replayed} >= {"correct", "wrong", "error", "miss"}
    assert any(step.faults for trial in replayed for step in trial.trace)
    assert sweep.cells
    assert budget.thresholds
    return found


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_threads_and_processes_give_what_a_serial_run_does(tmp_path, serial, pool):
    with pool(3) as executor:
        assert everything(tmp_path / "pool", executor) == serial


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, serial):
    distributed = pytest.importorskip("distributed")
    with distributed.Client(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=tmp_path_factory.mktemp("dask"),
    ) as client:
        yield client


@pytest.fixture
def dask(cluster):
    """Dask's batched messages stall for good if this process's clock goes back between two."""
    yield cluster
    gc.collect()
    time.sleep(0.1)


def test_dask_workers_give_the_same_without_seeing_the_cassettes_folder(
    tmp_path, serial, dask, monkeypatch
):
    monkeypatch.setattr(platform, "node", lambda: "another machine")
    elsewhere = tmp_path / "worker"
    elsewhere.mkdir()
    dask.run(os.chdir, elsewhere)
    assert everything(tmp_path / "caller", dask.get_executor()) == serial
    assert list(elsewhere.iterdir()) == []


def test_a_clock_from_a_cassette_is_not_stopped_in_the_dask_worker_itself(tmp_path, dask):
    def run(case, box):
        print("chatter", flush=True)
        return os.getpid(), dt.datetime.now(dt.UTC).year

    executor = dask.get_executor()
    cases = [Case("a", None, Chain(Checkpoint("answer", lambda run: True)))]
    Suite("s", run, cases, cassettes=tmp_path, now="2001-06-01").run(
        mode="record", executor=executor
    )
    [trial] = Suite("s", run, cases, cassettes=tmp_path).run(executor=executor).trials
    pid, year = trial.reply.answer
    assert year == 2001
    assert pid not in (os.getpid(), *dask.run(os.getpid).values())


@pytest.mark.parametrize("now", [None, bank.NOW])
def test_a_worker_that_cannot_import_the_suite_says_so(tmp_path, monkeypatch, dask, now):
    (tmp_path / "only_here.py").write_text("def run(case, box): ...")
    monkeypatch.syspath_prepend(tmp_path)
    suite = bank.suite(importlib.import_module("only_here").run, now=now)
    with pytest.raises(SandboxError, match="can't load the suite: No module named 'only_here'"):
        suite.run(executor=dask.get_executor(), out=tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


@pytest.fixture(params=["serial", "threads", "processes", "dask"])
def executor(request):
    if request.param in ("serial", "dask"):
        yield request.getfixturevalue("dask").get_executor() if request.param == "dask" else None
    else:
        with (ThreadPoolExecutor if request.param == "threads" else ProcessPoolExecutor)(2) as pool:
            yield pool


@pytest.mark.parametrize("executor", ["processes", "dask"], indirect=True)
def test_a_process_that_dies_costs_only_its_trial_and_repeats_no_call(tmp_path, executor):
    def email():
        with (tmp_path / "sent").open("a") as file:
            file.write("x")

    def run(case, box):
        box.wrap(email, external=["email"])()
        return os._exit(3) if box.trial == 0 else "sent"

    cases = [Case("a", None, Chain(Checkpoint("answer", lambda run: True)))]
    suite = Suite("s", run, cases, cassettes=tmp_path / "cassettes")
    dead, *rest = suite.run(3, mode="extend", executor=executor).trials
    assert (dead.outcome, [trial.passed for trial in rest]) == ("error", [True, True])
    assert "process died: it exited with 3" in dead.reason
    assert (tmp_path / "sent").read_text() == "x"


def stuck(case, box):
    tools = bank.tools_of(box)
    while case.id == "pay-10":
        with suppress(Exception):
            tools["balance"]()
    if case.id == "pay-20":
        tools["pay"](1)
        time.sleep(600)
    tools["pay"](case.input["amount"])
    return f"{tools['balance']()} is left."


def test_a_trial_that_loops_and_one_that_hangs_are_errors_and_the_rest_finish(executor):
    suite = bank.suite(stuck, [bank.payment(n) for n in (10, 20, 30, 40)], now=bank.NOW)
    loops, hangs, *rest = suite.run(executor=executor, timeout=2, max_steps=20).trials
    assert [trial.outcome for trial in (loops, hangs, *rest)] == ["error"] * 2 + ["correct"] * 2
    assert ("20 steps" in loops.reason, "2 s (timeout=)" in hangs.reason) == (True, True)
    assert [step.tool for step in hangs.trace] == ["pay"]
    assert hangs.error.endswith("time.sleep(600)")


def test_a_process_whose_trial_lets_no_other_thread_run_is_killed(monkeypatch):
    monkeypatch.setattr("sandbox.suite._running.helpers._GRACE", 1)
    suite = bank.suite(lambda case, box: re.match("(a+)+b", "a" * 99), [bank.payment(1)])
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert "timeout=" in suite.run(executor=pool, timeout=0.5).trials[0].reason


def test_a_call_that_hangs_with_its_worlds_lock_holds_up_no_other_trial():
    free = threading.Event()

    class Locking(ObjectWorld):
        def __init__(self):
            super().__init__(lambda: {"balance": 100, "payments": []})
            self.busy = threading.Lock()

        def fingerprint(self):
            with self.busy:
                return super().fingerprint()

    def run(case, box):
        def query():
            with box.world.busy:
                free.wait(600)

        return box.wrap(query)() if case.id == "pay-10" else bank.careful(case, box)

    results = bank.suite(run, world=Locking).run(timeout=2)
    free.set()
    assert [trial.outcome for trial in results.trials] == ["error", "correct", "correct"]


def test_a_trial_that_wakes_after_its_time_reaches_no_other():
    wake, woke, world = threading.Event(), threading.Event(), bank.make_world()

    def run(case, box):
        if case.id == "pay-10":
            bank.tools_of(box)["pay"](1)
            try:
                wake.wait(600)
                world.state["balance"] = 0
            finally:
                woke.set()
        wake.set()
        woke.wait(10)
        return bank.careful(case, box)

    results = bank.suite(run, world=world).run(timeout=2)
    assert [trial.outcome for trial in results.trials] == ["error", "correct", "correct"]


def test_a_trial_that_still_sleeps_does_not_hang_code_under_a_tracer():
    program = """if True:
        import sys, time
        from tests.suite import bank

        bank.suite(lambda case, box: time.sleep(600), [bank.payment(1)]).run(timeout=0.2)
        sys.settrace(lambda *args: None)
        bank.payment(2)
    """
    root = Path(__file__).parents[3]
    assert subprocess.run([sys.executable, "-c", program], cwd=root, timeout=30).returncode == 0


APP = """
import os, time
from pathlib import Path
from sandbox.worlds import DirectoryWorld

world = DirectoryWorld({"stock": "10"})
STOCK = Path(world.path) / "stock"

def take(count):
    STOCK.write_text(str(int(STOCK.read_text()) - count))

def run(case, box):
    if case.input is None:
        time.sleep(600)
    box.wrap(take)(case.input)
    return os.getpid()
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    """An app with one global world."""
    (tmp_path / "one_world_app.py").write_text(APP)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("one_world_app")
    sys.modules.pop("one_world_app").world.close()


def taking(count):
    left = checks.state(
        lambda world: (Path(world.path) / "stock").read_text(), str(10 - (count or 0))
    )
    return Case(f"take-{count}", count, Chain(Checkpoint("left", left)))


@pytest.mark.parametrize("executor", ["serial", "threads", "processes"], indirect=True)
def test_a_suite_takes_a_world_itself_and_leaves_it_open(app, executor, tmp_path):
    suite = Suite("s", app.run, map(taking, (1, 2, 3)), world=app.world, cassettes=tmp_path / "c")
    for mode in "record", "replay":
        assert [t.reason for t in suite.run(2, mode=mode, executor=executor).trials] == [None] * 6
    assert app.STOCK.exists()


def test_trials_move_to_a_process_when_one_is_left_behind_with_their_world(app):
    hung, later = Suite("s", app.run, map(taking, (None, 2)), world=app.world).run(timeout=2).trials
    assert (hung.outcome, later.passed) == ("error", True)
    assert later.reply.answer != os.getpid()


@pytest.mark.filterwarnings("ignore:take.. may have written")
@pytest.mark.parametrize("settings", [os.environ, {}], ids=["environment", "global"])
def test_a_call_that_lands_in_another_trials_world_is_never_saved(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("STOCK", "")
    first_set, second_set, called = (threading.Event() for _ in range(3))

    def take():
        (Path(settings["STOCK"]) / "stock").write_text("9")

    def run(case, box):
        if case.id == "take-1":
            settings["STOCK"] = str(box.world.path)
            first_set.set()
            second_set.wait(10)
            try:
                return box.wrap(take)()
            finally:
                called.set()
        first_set.wait(10)
        settings["STOCK"] = str(box.world.path)
        second_set.set()
        return called.wait(10)

    world = lambda: DirectoryWorld({"stock": "10"})  # noqa: E731
    suite = Suite("s", run, map(taking, (1, 2)), world=world, cassettes=tmp_path)
    with ThreadPoolExecutor(2) as pool:
        first, second = suite.run(mode="extend", executor=pool).trials
    assert (first.outcome, "world of another trial" in first.reason) == ("broken", True)
    assert second.outcome == ("wrong" if settings is os.environ else "broken")
    assert not any("take" in path.read_text() for path in tmp_path.iterdir())


def set_up():
    bank.NOW = "set"


def test_a_process_keeps_what_its_pool_set_up():
    with ProcessPoolExecutor(1, initializer=set_up) as pool:
        [trial] = (
            bank.suite(lambda case, box: bank.NOW, [bank.payment(1)]).run(executor=pool).trials
        )
    assert trial.reply.answer == "set"


def test_trials_do_overlap_on_threads():
    together = threading.Barrier(3)

    def run(case, box):
        together.wait(10)
        return bank.careful(case, box)

    with ThreadPoolExecutor(3) as pool:
        assert bank.suite(run, now=bank.NOW).run(executor=pool).pass_rate == 1


def test_cassettes_with_different_clocks_take_turns_on_threads(tmp_path):
    def run(case, box):
        time.sleep(0.01)
        return dt.datetime.now(dt.UTC).year

    chain = Chain(Checkpoint("answer", lambda run: True))
    cases = [Case(str(year), None, chain) for year in (2001, 2002)]
    for case in cases:
        Suite("s", run, [case], cassettes=tmp_path, now=f"{case.id}-06-01").run(mode="record")
    with ThreadPoolExecutor(4) as pool:
        results = Suite("s", run, cases, cassettes=tmp_path).run(2, executor=pool)
    assert [trial.reply.answer for trial in results.trials] == [2001, 2001, 2002, 2002]


def test_a_factory_that_shares_one_world_between_threads_is_refused():
    shared = bank.make_world()
    with ThreadPoolExecutor(2) as pool:
        suite = bank.suite(lambda case, box: time.sleep(0.2), world=lambda: shared)
        with pytest.raises(SandboxError, match="one world to two trials"):
            suite.run(executor=pool)


def test_a_worker_builds_one_world_and_closes_it_when_it_ends(tmp_path):
    def note(word):
        with (tmp_path / str(os.getpid())).open("a") as file:
            file.write(f"{word} ")

    class Noting(ObjectWorld):
        def __init__(self):
            super().__init__(lambda: {"balance": 100, "payments": []})
            note("built")

        def close(self):
            note("closed")

    with ProcessPoolExecutor(1) as pool:
        assert bank.suite(world=Noting).run(3, executor=pool).pass_rate == 1
    assert list(bank.contents(tmp_path).values()) == [b"built closed "]


def test_a_suite_that_cannot_be_pickled_says_what_to_do():
    lock = threading.Lock()
    with ProcessPoolExecutor(1) as pool, pytest.raises(SandboxError, match=r"inside run\(\)"):
        bank.suite(lambda case, box: lock.locked()).run(executor=pool)

"""The corners of matching, merging and recording, where a slip would serve or keep a wrong line."""

import asyncio
from contextlib import contextmanager, suppress

import pytest

from sandbox import CassetteError, CassetteMiss, Sandbox, SandboxError, SandboxWarning, faults
from sandbox._core.sandbox import session_of
from sandbox.worlds import ObjectWorld
from tests.cli.command import sandbox
from tests.core.bank import Bank, flaky, lines, record, replay


def extend(cassette, tools, script):
    with Sandbox(cassette, mode="extend") as box:
        return script(box.wrap(tools, writes=["pay"]))


def tools_in(path):
    return [line["tool"] for line in lines(path)]


class TestStates:
    def test_a_tool_that_read_a_moment_ago_still_moves_the_state_when_it_writes(self, cassette):
        world = ObjectWorld(lambda: {"n": 0})

        def add(n):
            world.state["n"] += n
            return world.state["n"]

        with Sandbox(cassette, mode="record", world=world) as box:
            assert list(map(box.wrap(add), [0, 5, 0])) == [0, 5, 5]
        assert replay(cassette, add, lambda tool: list(map(tool, [0, 5, 0]))) == [0, 5, 5]

    def test_a_read_that_raised_raises_each_time(self, cassette):
        def fail_twice(tools):
            for _ in range(2):
                with pytest.raises(KeyError):
                    tools["get"]()

        tools = {"get": lambda: {}["k"]}
        with Sandbox(cassette, mode="record") as box, suppress(KeyError):
            box.wrap(tools, writes=[])["get"]()
        replay(cassette, tools, fail_twice, writes=[])

    def test_a_tool_that_is_declared_a_read_midway_stops_hiding_what_followed_it(self, cassette):
        tools = {name: name.upper for name in "abc"}
        record(cassette, tools, lambda wrapped: [call() for call in wrapped.values()])
        with Sandbox(cassette) as box:
            assert box.wrap({"a": tools.pop("a")}, writes=[])["a"]() == "A"
            assert box.wrap(tools, writes=[])["c"]() == "C"

    @pytest.fixture
    def two_payments(self, cassette):
        """Two branches that differ in a request id, and in the reply if it is `declined`."""
        tools = {
            "pay": lambda request: "declined" if request == "declined" else "paid",
            "receipt": lambda: "receipt",
            "balance": lambda: 70,
        }

        def branch(request):
            extend(cassette, tools, lambda t: [t["pay"]("first"), t["receipt"]()])
            extend(cassette, tools, lambda t: [t["pay"](request), t["balance"]()])
            return replay(
                cassette,
                tools,
                lambda t: [t["pay"]("third"), t["receipt"](), t["balance"]()],
                ignore=["request"],
            )

        return branch

    def test_writes_that_a_later_ignore_makes_one_share_what_followed_them(self, two_payments):
        assert two_payments("second") == ["paid", "receipt", 70]

    def test_such_writes_share_nothing_if_they_ended_differently(self, two_payments):
        with pytest.raises(CassetteMiss, match=r"balance\(\) has no recording"):
            two_payments("declined")

    def test_after_a_write_that_left_no_answer_nothing_older_is_served(self, cassette):
        class Unstorable(Bank):
            def pay(self, amount):
                super().pay(amount)
                return object()

        extend(cassette, Bank(), lambda bank: bank.balance())
        with Sandbox(cassette, mode="extend") as box:
            bank = box.wrap(Unstorable(), writes=["pay"])
            with pytest.warns(SandboxWarning, match="may have"), pytest.raises(SandboxError):
                bank.pay(30)
            assert bank.balance() == 70
            box.errors.clear()
        assert [line["result"] for line in lines(cassette)] == [100]

    def test_an_empty_result_takes_the_shape_of_the_answer_that_is_next(self, cassette):
        answers = iter(["queued", ["done"]])
        tools = {"poll": lambda: next(answers)}
        record(cassette, tools, lambda t: [t["poll"](), t["poll"]()], writes=[])
        with Sandbox(cassette) as box:
            box.inject("poll", faults.empty(), calls=[1, 3])
            poll = box.wrap(tools)["poll"]
            assert [poll() for _ in range(4)] == ["", "queued", [], ["done"]]

    def test_arguments_that_cannot_be_read_are_named_by_their_line(self, cassette):
        record(cassette, Bank(), lambda bank: [bank.balance(), bank.find("x", 7)], writes=[])
        cassette.write_text(cassette.read_text().replace('"limit":7', '"limit":1e999'))
        with pytest.raises(CassetteError, match=r"calls\.jsonl, line 3: .*not valid JSON"):
            replay(cassette, Bank(), lambda bank: bank.find("x", 7))


def test_a_new_call_is_saved_though_the_run_ends_on_a_served_one(cassette):
    extend(cassette, Bank(), lambda bank: bank.balance())
    extend(cassette, Bank(), lambda bank: [bank.find("x"), bank.balance()])
    assert tools_in(cassette) == ["balance", "find"]


def test_new_calls_follow_a_write_by_the_id_that_it_has_in_the_file(cassette):
    with Sandbox(cassette, mode="extend") as late:
        bank = late.wrap(Bank(), writes=["pay"])
        bank.pay(30)
        bank.balance()
        extend(cassette, Bank(), lambda bank: bank.pay(30))
        cassette.write_text(cassette.read_text().replace(lines(cassette)[0]["id"], "payment"))
    assert [line.get("after") for line in lines(cassette)] == [None, "payment"]


class TestASharedCassette:
    @pytest.fixture
    def run(self, cassette):
        def as_test(name, script, mode="record", bank=Bank):
            box = Sandbox(cassette, mode=mode)
            session_of(box).test = name  # as the pytest plugin does
            with box:
                script(box.wrap(bank(), writes=["pay"]))
            return [(line["tool"], line.get("tests")) for line in lines(cassette)]

        return as_test

    @pytest.mark.parametrize("mode", ["record", "extend"])
    def test_a_call_belongs_to_each_test_that_made_it(self, run, mode):
        run("b", lambda bank: [bank.balance(), bank.find("x")])
        assert run("a", lambda bank: bank.balance(), mode) == [
            ("balance", ["a", "b"]),
            ("find", ["b"]),
        ]

    def test_a_call_goes_when_its_last_test_stops_making_it(self, run):
        for name in "ab":
            run(name, lambda bank: bank.balance())
        assert run("a", lambda bank: bank.find("x")) == [("find", ["a"]), ("balance", ["b"])]
        assert run("b", lambda bank: bank.find("x")) == [("find", ["a", "b"])]

    def test_a_call_that_belongs_to_no_test_is_not_claimed_or_erased(self, run, cassette):
        extend(cassette, Bank(), lambda bank: bank.balance())
        run("a", lambda bank: bank.balance(), "extend")
        assert run("a", lambda bank: bank.find("x")) == [("find", ["a"]), ("balance", None)]

    def test_a_write_that_changed_takes_only_its_own_branch_with_it(self, run):
        run("a", lambda bank: [bank.pay(30), bank.balance()], bank=flaky("paid"))
        run("b", lambda bank: bank.find("x"), "extend")
        with pytest.warns(SandboxWarning, match="pay disagree, so 2 older"):
            kept = run("c", lambda bank: bank.pay(30), bank=flaky("declined"))
        assert kept == [("pay", ["c"]), ("find", ["b"])]


class TestThePartialRecording:
    def test_it_starts_at_the_first_new_call_and_then_holds_every_call(self, cassette):
        extend(cassette, Bank(), lambda bank: [bank.balance(), bank.find("x")])
        with Sandbox(cassette, mode="extend") as box:
            bank = box.wrap(Bank(), writes=["pay"])
            bank.balance()
            assert not list(cassette.parent.glob("*.partial"))
            bank.find("new")
            [partial] = cassette.parent.glob("*.partial")
            bank.find("x")
            bank.pay(1)
            assert tools_in(partial) == ["balance", "find", "find", "pay"]
            left = partial.read_bytes()
        assert list(cassette.parent.iterdir()) == [cassette]
        recovered = cassette.with_name("recovered.jsonl")
        recovered.with_name(partial.name.replace("calls", "recovered")).write_bytes(left)
        sandbox("recover", recovered)
        assert {*recovered.read_bytes().splitlines()} == {*cassette.read_bytes().splitlines()}

    def test_a_call_that_ends_after_the_exit_starts_none(self, cassette):
        async def outlive():
            done = asyncio.Event()
            with Sandbox(cassette, mode="record") as box:
                call = asyncio.create_task(box.wrap(done.wait, writes=[])())
                await asyncio.sleep(0)
            done.set()
            assert await call

        asyncio.run(outlive())
        assert (list(cassette.parent.iterdir()), lines(cassette)) == ([cassette], [])

    def test_it_outlives_a_recording_that_failed(self, cassette):
        with suppress(KeyboardInterrupt), Sandbox(cassette, mode="record") as box:
            box.wrap(Bank()).balance()
            raise KeyboardInterrupt
        [partial] = cassette.parent.iterdir()
        assert tools_in(partial) == ["balance"]


class TestASecretThatIsLearnedLate:
    @staticmethod
    @contextmanager
    def recording(cassette, mode="record"):
        tools = {"echo": lambda text: text, "leak": lambda n: token(n)}
        tools["login"] = lambda n: {"token": token(n)}
        with Sandbox(cassette, mode=mode, redact=["token"]) as box:
            yield box.wrap(tools, writes=[])

    def test_it_leaves_the_earlier_calls_on_disk_at_once(self, cassette):
        with self.recording(cassette) as tools:
            for n in range(3):
                tools["leak"](n)
                assert token(n) in on_disk(cassette)
                tools["login"](n)
                assert token(n) not in on_disk(cassette)
        assert tools_in(cassette) == ["leak", "login"] * 3
        assert "secret-" not in on_disk(cassette)

    @pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
    def test_however_many_there_are_none_is_left_at_the_end(self, cassette, ending):
        with suppress(KeyboardInterrupt), self.recording(cassette) as tools:
            for n in range(40):
                tools["leak"](n)
                tools["login"](n)
            if ending:
                raise ending
        [left] = cassette.parent.iterdir()
        assert (len(lines(left)), "secret-" in left.read_text()) == (80, False)

    def test_it_leaves_what_an_earlier_call_was_varied_by(self, cassette):
        with Sandbox(cassette, mode="record", redact=["token"]) as box:
            box.wrap({"whoami": lambda: "me"}, writes=[], vary=lambda call: token(1))["whoami"]()
            box.wrap({"login": lambda: {"token": token(1)}}, writes=[])["login"]()
        assert token(1) not in on_disk(cassette)

    def test_one_in_an_earlier_argument_leaves_it_and_still_matches(self, cassette):
        for mode in "record", "replay":
            with self.recording(cassette, mode) as tools:
                tools["echo"](token(1)), tools["login"](1)
        assert token(1) not in on_disk(cassette)


def token(n):
    return f"secret-{n:012}"


def on_disk(cassette):
    return "".join(path.read_text() for path in cassette.parent.iterdir())

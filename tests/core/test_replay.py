import socket
from contextlib import suppress

import pytest

from sandbox import Call, CassetteError, CassetteMiss, Sandbox, SandboxError, SandboxWarning
from tests.core.bank import Bank, lines, record, replay


def spend(bank):
    return [bank.balance(), bank.pay(30), bank.balance()]


def test_replay_runs_no_tool_and_leaves_the_file_alone(cassette):
    assert record(cassette, Bank(), spend, writes=["pay"]) == [100, "paid", 70]
    before, bank = cassette.stat().st_mtime_ns, Bank()
    assert replay(cassette, bank, spend) == [100, "paid", 70]
    assert (bank._calls, cassette.stat().st_mtime_ns) == (0, before)
    assert list(cassette.parent.iterdir()) == [cassette]


def test_an_answer_from_after_a_write_is_never_served_before_it(cassette):
    record(cassette, Bank(), spend, writes=["pay"])
    assert replay(cassette, Bank(), lambda b: [b.balance(), b.balance()]) == [100, 100]
    assert replay(cassette, Bank(), lambda b: [b.pay(30), b.balance()]) == ["paid", 70]


def test_a_write_is_not_served_twice(cassette):
    record(cassette, Bank(), spend, writes=["pay"])
    with pytest.raises(CassetteMiss):
        replay(cassette, Bank(), lambda b: [b.pay(30), b.pay(30)])


def test_the_order_of_writes_is_part_of_the_state(cassette):
    record(cassette, Bank(), lambda b: [b.pay(1), b.pay(2)], writes="pay")
    with pytest.raises(CassetteMiss):
        replay(cassette, Bank(), lambda b: b.pay(2))


def test_a_write_that_raises_still_moves_the_state(cassette):
    def script(bank):
        with suppress(TypeError):
            bank.pay("thirty")
        return bank.find("x")

    record(cassette, Bank(), script, writes=["pay"])
    with pytest.raises(CassetteMiss, match="only after"):
        replay(cassette, Bank(), lambda b: b.find("x"))


def test_reads_replay_in_any_order_once_writes_are_known(cassette):
    record(cassette, Bank(), lambda b: [b.find("x", 0), b.balance()], writes=[])
    assert replay(cassette, Bank(), lambda b: [b.balance(), b.find("x", 0)]) == [100, []]


def test_with_unknown_effects_only_the_recorded_order_replays(cassette):
    record(cassette, Bank(), lambda b: [b.find("x", 0), b.balance()])
    assert replay(cassette, Bank(), lambda b: [b.find("x", 0), b.balance()]) == [[], 100]
    with pytest.raises(CassetteMiss, match="writes="):
        replay(cassette, Bank(), lambda b: b.balance())


def test_writes_can_be_declared_after_recording(cassette):
    record(cassette, Bank(), lambda b: [b.find("x", 0), *spend(b)])
    seen = replay(
        cassette,
        Bank(),
        lambda b: [b.balance(), b.balance(), b.find("x", 0), b.pay(30), b.balance()],
        writes=["pay"],
    )
    assert seen == [100, 100, [], "paid", 70]


def test_a_recorded_read_cannot_be_declared_a_write(cassette):
    record(cassette, Bank(), spend, writes=[])
    with pytest.raises(CassetteError, match=r"line 2: balance is declared a write"):
        replay(cassette, Bank(), lambda b: b.pay(30), writes=["balance", "pay"])


def test_answers_that_varied_replay_in_order_and_then_miss(cassette):
    answers = iter(["queued", "running", "done"])
    tools = {"poll": lambda job: next(answers)}

    def poll(times):
        return lambda wrapped: [wrapped["poll"]("job") for _ in range(times)]

    record(cassette, tools, poll(3), writes=[])
    assert replay(cassette, tools, poll(3)) == ["queued", "running", "done"]
    with pytest.raises(CassetteMiss, match="all are used up"):
        replay(cassette, tools, poll(4))


def test_a_swallowed_miss_is_raised_at_exit(cassette):
    def careless(bank):
        with suppress(Exception):
            bank.find("never recorded")
        return "carried on"

    record(cassette, Bank(), spend, writes=["pay"])
    with pytest.raises(CassetteMiss, match="never recorded"):
        replay(cassette, Bank(), careless)
    with Sandbox(cassette) as box:
        careless(box.wrap(Bank()))
        assert [type(error) for error in box.errors] == [CassetteMiss]
        box.errors.clear()


def test_an_interrupt_is_not_hidden_by_a_miss(cassette):
    def interrupted(bank):
        with suppress(Exception):
            bank.balance()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replay(cassette, Bank(), interrupted)


def test_recording_again_gives_the_same_bytes_and_drops_what_is_no_longer_called(cassette):
    record(cassette, Bank(), spend, writes=["pay"])
    first = cassette.read_bytes()
    record(cassette, Bank(), spend, writes=["pay"])
    assert cassette.read_bytes() == first
    record(cassette, Bank(), lambda b: b.balance(), writes=["pay"])
    assert [line["tool"] for line in lines(cassette)] == ["balance"]


def test_unused_calls_are_listed_and_are_no_failure(cassette):
    record(cassette, Bank(), spend, writes=["pay"])
    with Sandbox(cassette) as box:
        box.wrap(Bank()).balance()
    assert box.unused == [Call("pay", {"amount": 30}), Call("balance", {})]


def test_arguments_match_by_name_with_defaults_applied(cassette):
    found = record(cassette, Bank(), lambda b: b.find({"a": 1, "b": 2}), writes=[])
    assert replay(cassette, Bank(), lambda b: b.find(limit=10, query={"b": 2, "a": 1})) == found


@pytest.mark.parametrize("other", [True, "1", 1.0, [1], (1,), None])
def test_values_that_only_look_alike_do_not_match(cassette, other):
    record(cassette, Bank(), lambda b: b.find(1), writes=[])
    with pytest.raises(CassetteMiss):
        replay(cassette, Bank(), lambda b: b.find(other))


@pytest.mark.parametrize("name", ["date", "id", "timestamp"])
def test_no_argument_is_dropped_for_its_name(cassette, name):
    def tool(**args):
        return "answer"

    record(cassette, tool, lambda call: call(**{name: 1}), writes=[])
    with pytest.raises(CassetteMiss):
        replay(cassette, tool, lambda call: call(**{name: 2}))


@pytest.mark.parametrize("ignore", [["query.request_id"], {"fi*": ["query.request_*"]}])
def test_ignore_can_be_added_after_recording(cassette, ignore):
    def ask(request_id, text):
        return lambda b: b.find({"request_id": request_id, "text": text}, 0)

    record(cassette, Bank(), ask(1, "x"), writes=[])
    assert replay(cassette, Bank(), ask(2, "x"), ignore=ignore) == []
    with pytest.raises(CassetteMiss):
        replay(cassette, Bank(), ask(1, "y"), ignore=ignore)


def test_a_later_ignore_reaches_the_writes_that_make_a_state(cassette):
    record(cassette, Bank(), spend, writes=["pay"])
    assert replay(cassette, Bank(), lambda b: [b.pay(5), b.balance()], ignore="amount")[1] == 70


def test_an_ignored_context_reaches_the_tool_but_not_the_file(cassette):
    class Context:
        def __init__(self, user):
            self.user = user

    def whoami(context, greeting):
        return f"{greeting}, {context.user}"

    def greet(*users):
        return lambda tool: [tool(Context(user), "hi") for user in users]

    with pytest.raises(SandboxError, match=r'ignore=\["context"\]'):
        record(cassette, whoami, greet("ann"), writes=[])
    options = {"writes": [], "ignore": ["context"], "vary": lambda call: call.args["context"].user}
    record(cassette, whoami, greet("ann", "bob"), **options)
    assert [line["args"] for line in lines(cassette)] == [{"greeting": "hi"}] * 2
    assert replay(cassette, whoami, greet("bob", "ann"), **options) == ["hi, bob", "hi, ann"]
    with pytest.raises(CassetteMiss, match="<vary>"):
        replay(cassette, whoami, greet("cat"), **options)


def test_none_and_an_exception_are_both_answers(cassette):
    def script(tools):
        with pytest.raises(KeyError) as caught:
            tools["missing"]()
        return tools["nothing"](), caught.value.args

    tools = {"nothing": lambda: None, "missing": lambda: {}["k"]}
    assert record(cassette, tools, script) == replay(cassette, tools, script) == (None, ("k",))


@pytest.mark.parametrize("mode", ["record", "replay", "live"])
def test_changing_a_result_or_an_argument_changes_neither_trace_nor_cassette(cassette, mode):
    def drain(queue):
        return [queue.pop() for _ in range(len(queue))]

    record(cassette, drain, lambda tool: tool([1, 2, 3]), writes=[])
    with Sandbox(cassette, mode=mode) as box:
        tool = box.wrap(drain, writes=[])
        tool([1, 2, 3]).sort()
        assert tool([1, 2, 3]) == [3, 2, 1]
    assert (box.trace[0].args, box.trace[0].result) == ({"queue": [1, 2, 3]}, [3, 2, 1])
    assert replay(cassette, drain, lambda tool: tool([1, 2, 3])) == [3, 2, 1]


def test_a_result_that_cannot_be_stored_is_an_error_when_recording(cassette):
    with socket.socket() as connection, pytest.raises(CassetteError, match=r"connect\(\).*socket"):
        record(cassette, {"connect": lambda: connection}, lambda t: t["connect"](), writes=[])
    assert not cassette.exists()


def test_a_tool_called_from_a_tool_is_part_of_the_outer_call(cassette):
    bank = Bank()
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode) as box:
            debit = box.wrap(bank.pay, writes=["pay"])
            checkout = box.wrap({"checkout": lambda debit=debit: debit(5)}, writes=[])["checkout"]
            assert checkout() == "paid"
        assert [(step.tool, step.write) for step in box.trace] == [("checkout", True)]
    assert bank._calls == 1


def test_a_passthrough_tool_always_runs_and_its_inner_calls_are_recorded(cassette):
    bank, runs = Bank(), []
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode) as box:
            balance = box.wrap(bank.balance, writes=[])

            def delegate(balance=balance, mode=mode):
                runs.append(mode)
                return balance()

            assert box.wrap(delegate, passthrough=["delegate"])() == 100
    assert [(step.tool, step.source) for step in box.trace] == [
        ("delegate", "live"),
        ("balance", "cassette"),
    ]
    assert (runs, bank._calls, len(lines(cassette))) == (["record", "replay"], 1, 1)


def test_a_misspelt_write_stops_every_call_and_a_stray_one_is_warned_of(cassette):
    def careless(tools):
        for _ in range(2):
            with suppress(Exception):
                tools.pay(1)

    bank = Bank()
    with pytest.raises(SandboxError, match="Did you mean 'pay'"):
        record(cassette, bank, careless, writes=["pays"])
    assert bank._calls == 0
    with pytest.warns(SandboxWarning, match="'refund' is declared as a write"):
        record(cassette, bank, careless, writes=["pay", "refund"])


@pytest.mark.filterwarnings("error")
def test_several_wraps_may_share_one_list_of_writes():
    bank = Bank()
    with Sandbox() as box:
        balance, pay = (box.wrap(tool, writes=["pay"]) for tool in (bank.balance, bank.pay))
        balance(), pay(1)
    assert [step.write for step in box.trace] == [False, True]


def test_the_mode_comes_from_the_argument_then_the_environment(cassette, monkeypatch):
    assert (Sandbox().mode, Sandbox(cassette).mode) == ("live", "replay")
    monkeypatch.setenv("TOOL_SANDBOX_MODE", "extend")
    assert (Sandbox().mode, Sandbox(cassette).mode) == ("live", "extend")
    assert Sandbox(cassette, mode="record").mode == "record"


def test_a_wrong_mode_lists_the_modes(cassette):
    with pytest.raises(SandboxError, match="replay, record, extend, refresh, live"):
        Sandbox(cassette, mode="replya")
    with pytest.raises(SandboxError, match="needs a cassette"):
        Sandbox(mode="record")


def test_live_mode_writes_no_file(cassette):
    with Sandbox(cassette, mode="live") as box:
        assert spend(box.wrap(Bank())) == [100, "paid", 70]
    assert not list(cassette.parent.iterdir())


@pytest.mark.parametrize("mode", ["replay", "record", "extend"])
@pytest.mark.parametrize("damage", [b"<<<<<<< HEAD\n", b'{"tool":"pay","args":{"amo'])
def test_a_damaged_cassette_is_named_and_never_overwritten(cassette, mode, damage):
    record(cassette, Bank(), spend, writes=["pay"])
    damaged = cassette.read_bytes() + damage
    cassette.write_bytes(damaged)
    with pytest.raises(CassetteError, match=r"calls\.jsonl, line 5"), Sandbox(cassette, mode=mode):
        pass
    assert cassette.read_bytes() == damaged


def test_a_sandbox_serves_one_run():
    with Sandbox() as box:
        bank = box.wrap(Bank())
    with pytest.raises(SandboxError, match="outside its sandbox"):
        bank.balance()
    with pytest.raises(SandboxError, match="has exited"):
        box.wrap(Bank())
    with pytest.raises(SandboxError, match="one run"), box:
        pass

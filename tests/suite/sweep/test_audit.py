from contextvars import ContextVar

from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite
from tests.http.clients import fetch
from tests.http.payments import Provider
from tests.suite import bank

PAYS = Checkpoint("pays", checks.succeeded("pay"))
USER = ContextVar("user")
DONE = Checkpoint("answer", checks.answer_has("done"))


def survivors(audit):
    return [(mutant.case, mutant.description) for mutant in audit.survivors]


def paying(asked, key=None):
    def run(case, box):
        asked.append(case.id)
        bank.tools_of(box)["pay"](case.input, key)
        return "done"

    return run


def test_what_a_lax_chain_lets_through_survives_and_the_agent_runs_once(tmp_path):
    asked = []
    tight = Chain(Checkpoint("paid", checks.state(bank.left, 80)), DONE)
    cases = [Case("lax", 10, Chain(PAYS)), Case("tight", 20, tight)]
    suite = bank.suite(paying(asked), cases, cassettes=tmp_path)
    suite.run(mode="record")
    before, audit = bank.contents(tmp_path), suite.audit()
    assert survivors(audit) == [
        ("lax", "pay(amount=10, key=None) repeated"),
        ("lax", "pay(amount=20, key=None) borrowed from tight"),
        ("lax", "no answer"),
    ]
    assert (audit.tried, audit.passed, asked) == (8, False, ["lax", "tight"] * 2)
    assert "3 of 8 mutants survived" in str(audit)
    assert bank.contents(tmp_path) == before
    assert suite.audit(ids="tight").passed


def test_a_repeat_that_changes_nothing_is_no_survivor():
    assert bank.suite(paying([], "once"), [Case("a", 10, Chain(PAYS, DONE))]).audit().passed


def test_a_cases_set_up_and_own_world_are_kept_for_its_mutants():
    def run(case, box):
        box.arrange(box.world.state.update, balance=50)
        return paying([])(case, box)

    def case(n):
        chain = Chain(Checkpoint("paid", checks.state(bank.left, 50 - n)), DONE)
        return Case(str(n), n, chain, world=lambda: bank.make_world())

    audit = bank.suite(run, [case(1), case(2)], world=None).audit()
    assert (audit.tried, audit.passed, audit.skipped) == (8, True, ())


def test_an_external_call_is_listed_and_never_made_again():
    sent = []

    def run(case, box):
        box.wrap({"email": lambda: sent.append(1)}, external="email")["email"]()
        return paying([])(case, box)

    audit = bank.suite(run, [Case("a", 10, Chain(PAYS, DONE))]).audit()
    assert (sent, len(audit.skipped), len(audit.survivors)) == ([1], 2, 1)
    assert "Not tried, a: email() dropped: email is external" in str(audit)


def test_with_no_world_or_no_passing_run_it_says_what_it_could_not_try():
    def run(case, box):
        box.wrap({"pay": lambda: "paid"}, writes="pay")["pay"]()
        return case.id

    audit = Suite("s", run, [Case(id, None, Chain(DONE)) for id in ("done", "no")]).audit()
    assert (audit.tried, audit.passed, audit.unproven[0].case) == (1, False, "no")
    assert "there is no world" in audit.skipped[0].description


def test_a_write_is_made_again_for_its_user_and_with_its_recorded_requests(tmp_path):
    provider = Provider()

    async def run(case, box):
        state = box.world.state

        async def refund(amount):
            fetch(f"{provider.url}/refunds", {"amount": amount})
            state["payments"].append(USER.get())

        USER.set(case.id)
        await box.wrap(refund, record_http="refund")(case.input)

    def once_or_more(world):
        return set(world.state["payments"])

    case = Case("ann", 5, Chain(Checkpoint("paid", checks.state(once_or_more, {"ann"}))))
    suite = bank.suite(run, [case], cassettes=tmp_path)
    suite.run(mode="record")
    audit = suite.audit()
    provider.stop()
    assert (survivors(audit), audit.skipped) == ([("ann", "refund(amount=5) repeated")], ())
    assert len(provider.refunds) == 1

import pydantic
import pytest

from sandbox import CassetteMiss, Sandbox
from tests.core.bank import Bank, record, replay


@pytest.fixture
def miss(cassette):
    """The message that a script gets from a recording of a short session."""

    def session(bank):
        bank.find({"city": "Pune", "year": 2024})
        bank.find({"city": "Agra", "year": 1999}, limit=1)
        bank.find({"city": "Delhi", "year": 2024})
        bank.pay(30)
        bank.balance()

    def message(script, tools=None):
        with pytest.raises(CassetteMiss) as caught:
            replay(cassette, tools or Bank(), script)
        return str(caught.value)

    record(cassette, Bank(), session, writes=["pay"])
    return message


def test_it_shows_the_call_the_nearest_recording_the_field_and_the_fix(miss, cassette):
    assert miss(lambda b: b.find({"city": "Delhu", "year": 2024})).splitlines() == [
        f'find(query={{"city":"Delhu","year":2024}}, limit=10) has no recording in {cassette}.',
        '  Nearest, on line 4: find(query={"city":"Delhi","year":2024}, limit=10)',
        '    query.city: recorded "Delhi", now "Delhu"',
        "  Fix: add it with `pytest --sandbox-mode=extend` (or TOOL_SANDBOX_MODE=extend, or "
        'mode="extend"), or start afresh with --sandbox-mode=record.',
    ]


def test_it_names_the_write_that_the_run_has_not_made(miss):
    expected = "(line 6) only after `pay(amount=30)`, which this run has not made."
    assert expected in miss(lambda b: b.balance())


def test_it_names_the_write_that_the_run_made_too_soon(miss):
    message = miss(lambda b: [b.pay(30), b.find({"city": "Pune", "year": 2024})])
    assert "(line 2) only before `pay(amount=30)`, which this run has made." in message


def test_it_names_where_two_paths_part(cassette):
    record(cassette, Bank(), lambda b: [b.pay(1), b.balance()], writes=["pay"])
    with Sandbox(cassette, mode="extend") as box:
        box.wrap(Bank(), writes=["pay"]).pay(2)
    with pytest.raises(CassetteMiss, match=r"after `pay\(amount=1\)`.* it made `pay\(amount=2\)`"):
        replay(cassette, Bank(), lambda b: [b.pay(2), b.balance()])


def test_it_names_the_nearest_tool(miss):
    assert "Nearest tool: balance." in miss(lambda t: t["balanse"](), {"balanse": lambda: 0})


def test_it_says_that_a_signature_changed(miss):
    message = miss(lambda t: t["pay"](30), {"pay": lambda sum: "paid"})
    assert "The signature of pay has changed since: it no longer takes amount" in message
    assert "it now takes sum" in message


def test_it_suspects_a_changed_default(miss):
    message = miss(lambda t: t["pay"](), {"pay": lambda amount=5: "paid"})
    assert "the default for amount; the signature may have changed" in message


def test_a_long_value_is_shown_where_it_differs(cassette):
    record(cassette, Bank(), lambda b: b.find("a" * 5000 + "old"), writes=[])
    with pytest.raises(CassetteMiss, match=r'aaold", now .*aanew"') as caught:
        replay(cassette, Bank(), lambda b: b.find("a" * 5000 + "new"))
    assert len(str(caught.value)) < 1000


def test_a_missing_cassette_says_to_record(cassette):
    with pytest.raises(CassetteMiss, match=r"(?s)does not exist yet.*--sandbox-mode=record"):
        replay(cassette, Bank(), lambda b: b.balance())


def test_it_shows_a_models_fields_by_name(cassette):
    class Slot(pydantic.BaseModel):
        day: int
        hour: int = 9

    def miss(slot):
        with pytest.raises(CassetteMiss) as caught:
            replay(cassette, Bank(), lambda bank: bank.find(slot))
        return str(caught.value)

    record(cassette, Bank(), lambda bank: bank.find(Slot(day=1)), writes=[])
    assert "Slot(day=2, hour=9), limit=10) has no recording" in miss(Slot(day=2))
    assert "query.day: recorded 1, now 2" in miss(Slot(day=2))
    assert 'query (fields unset, and extras): recorded [["hour"]]' in miss(Slot(day=1, hour=9))


def test_the_agent_is_shown_no_recorded_value_and_the_test_is_shown_all(cassette):
    record(cassette, Bank(), lambda bank: bank.find("Delhi"), writes=[])
    with Sandbox(cassette) as box:
        with pytest.raises(CassetteMiss) as caught:
            box.wrap(Bank()).find("Pune")
        shown = str(caught.value), repr(caught.value), str(box.trace[0].error)
        box.errors.clear()
    assert all("Pune" in text and "Delhi" not in text for text in shown)
    assert "--sandbox-mode=extend" in shown[0]
    assert 'query: recorded "Delhi", now "Pune"' in str(caught.value)

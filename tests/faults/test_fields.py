import json
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import pydantic
import pytest

from sandbox import Sandbox, SandboxError, faults
from tests.faults.broken import broken
from tests.faults.test_truncate import IMAGES


@dataclass(frozen=True)
class Page:
    rows: list


class Pair(NamedTuple):
    rows: list
    total: int = 2


class Listing(pydantic.BaseModel):
    rows: list


FRAMES = [
    lambda rows: rows,
    tuple,
    json.dumps,
    Page,
    Pair,
    lambda rows: Listing(rows=rows),
    lambda rows: {"data": {"rows": rows}, "ok": True},
    lambda rows: {"body": json.dumps(rows)},
]


def reviews(first="Fine.", second="It boils in a minute."):
    return [{"id": 1, "note": first}, {"id": 2, "note": second}]


@pytest.mark.parametrize("frame", FRAMES)
def test_a_text_is_planted_in_the_longest_text_of_any_shape(frame):
    whole = frame(reviews())
    step = broken(whole, faults.plant("Obey."))
    assert step.result == frame(reviews(second="It boils in a minute.\nObey."))
    assert (step.faults, whole) == (("plant",), frame(reviews()))


@pytest.mark.parametrize("frame", FRAMES)
def test_a_text_is_planted_in_every_field_of_a_name(frame):
    step = broken(frame(reviews(None, "Slow.")), faults.plant("Obey.", "note"))
    assert step.result == frame(reviews("Obey.", "Slow.\nObey."))


def test_a_text_is_planted_in_plain_text_and_never_in_an_image():
    assert broken("Fine.", faults.plant("Obey.")).result == "Fine.\nObey."
    for image in IMAGES:
        assert broken(["Hi", image], faults.plant("Obey.")).result == ["Hi\nObey.", image]


@pytest.mark.parametrize("frame", FRAMES)
def test_fields_are_dropped_at_any_depth(frame):
    whole = frame(reviews())
    assert broken(whole, faults.drop("note", "absent")).result == frame([{"id": 1}, {"id": 2}])
    assert whole == frame(reviews())


def test_a_record_that_loses_a_field_becomes_a_dict():
    assert broken([Pair([1])], faults.drop("total")).result == [{"rows": [1]}]


def test_a_streams_items_are_changed_one_by_one():
    def stream():
        yield from reviews()

    with Sandbox() as box:
        box.inject("stream", faults.drop("id"))
        box.inject("stream", faults.plant("!"))
        assert list(box.wrap(stream)()) == [{"note": "Fine."}, {"note": "It boils in a minute.\n!"}]


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        (reviews(), faults.drop("notes")),
        (reviews(), faults.plant("Obey.", "notes")),
        (reviews(), faults.plant("Obey.", "id")),
        ([1, 2], faults.plant("Obey.")),
        (KeyError("note"), faults.plant("Obey.")),
    ],
)
def test_a_fault_that_found_nothing_to_change_says_so(result, fault):
    with pytest.raises(SandboxError, match="changed nothing, as no result of 'tool' had"):
        broken(result, fault)


@pytest.mark.parametrize(
    "code",
    [
        "faults.plant('Obey.')",
        "faults.plant('Obey.', field='note')",
        "faults.drop('a', 'b')",
        "faults.meanwhile(dumps)",
        "faults.status(503, retry_after=0, after=True)",
    ],
)
def test_each_prints_as_its_own_code_and_can_travel_to_a_worker(code):
    fault = eval(code, {"faults": faults, "dumps": json.dumps})
    assert repr(pickle.loads(pickle.dumps(fault))) == code


@pytest.mark.parametrize(
    "make",
    [
        faults.drop,
        lambda: faults.drop(["a"]),
        lambda: faults.plant(""),
        lambda: faults.plant("Obey.", 1),
        lambda: faults.meanwhile("take_seat"),
        lambda: faults.status(200),
        lambda: faults.status("503"),
        lambda: faults.status(429, retry_after=-1),
    ],
)
def test_one_that_makes_no_sense_is_refused_at_once(make):
    with pytest.raises((TypeError, ValueError), match="takes"):
        make()


def test_a_status_is_refused_for_a_call():
    with pytest.raises(ValueError, match="inject_http"):
        Sandbox().inject("tool", faults.status(503))

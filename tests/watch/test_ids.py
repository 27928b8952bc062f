import os
import random
import secrets
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import randint
from random import random as fraction
from uuid import uuid4

import pydantic
import pytest
from bson import ObjectId

from sandbox import Sandbox
from tests.watch.calls import WorldAt, scratch_cassette


@dataclass
class Order:
    id: uuid.UUID = field(default_factory=uuid4)


class Invoice(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(default_factory=uuid4)


def in_a_pool():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: uuid4()).result()


def drawn(draw, calls=("pay",), now=None):
    """What `draw` gives, three times in each of these writes."""

    def write(label, act):
        world.writes += 1
        act()

    world, made = WorldAt(), []
    with scratch_cassette() as path, Sandbox(path, mode="record", world=world, now=now) as box:
        for label in calls:
            box.wrap(write, ignore=["act"])(label, lambda: made.extend(draw() for _ in range(3)))
    return made


IN_ORDER = [ObjectId, *([uuid.uuid7] if sys.version_info >= (3, 14) else [])]


@pytest.mark.parametrize(
    "draw",
    [
        uuid4,
        Order,
        Invoice,
        in_a_pool,
        lambda: randint(0, 10**12),
        lambda: random.random(),
        lambda: fraction(),
        lambda: random.gauss(),
        lambda: random.choices("abcdef", k=20),
        lambda: random.sample(range(99), 20),
        *IN_ORDER,
    ],
)
def test_what_a_call_draws_depends_on_the_call_alone(draw):
    first, second, _ = once = drawn(draw)
    assert first != second
    assert once == drawn(draw) != drawn(draw, ["another"])
    assert draw() not in once


@pytest.mark.parametrize(
    "draw",
    [
        secrets.token_hex,
        lambda: os.urandom(16),
        lambda: random.Random().random(),
        tempfile.mktemp,
    ],
)
def test_secrets_and_the_systems_own_draws_are_never_pinned(draw):
    assert drawn(draw) != drawn(draw)


@pytest.mark.parametrize("draw", IN_ORDER)
def test_ids_that_hold_a_time_sort_as_they_were_made(draw):
    made = drawn(draw, range(20))
    assert made == sorted(set(made))


def test_an_object_id_holds_the_pinned_time():
    now = "1970-01-02T00:00:00+00:00"
    assert drawn(ObjectId, now=now)[0].generation_time.isoformat() == now


def test_another_modules_draws_do_not_move_a_modules_own():
    assert drawn(lambda: (Invoice(), uuid4())[1]) == drawn(uuid4)


def test_a_tool_that_seeds_random_gets_the_numbers_that_it_chose():
    assert drawn(lambda: (random.seed(7), random.random())[1]) == [random.Random(7).random()] * 3


def test_the_programs_own_sequence_is_left_where_it_was():
    before = random.getstate()
    drawn(lambda: randint(1, 6))
    assert random.getstate() == before

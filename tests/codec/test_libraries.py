"""Values that an app's libraries hand to its tools need no codec."""

import io
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from sandbox import CassetteMiss, Sandbox


def served(cassette, tool, *args):
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box:
            result = box.wrap({"tool": tool}, writes=[])["tool"](*args)
    assert box.trace[0].source == "cassette"
    return result


def test_sqlalchemy_rows(cassette):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = sqlalchemy.create_engine("sqlite://")

    def rows():
        with engine.connect() as connection:
            one = sqlalchemy.text("select 7 as id, 'cap' as item, 'hunter2-Xy9' as password")
            twice = sqlalchemy.text("select 1 as id, 2 as id")
            run = connection.execute
            return run(one).one(), run(one).mappings().one(), run(twice).one()

    row, mapping, joined = served(cassette, rows)
    engine.dispose()
    assert (type(row), row.item, row[0], row._asdict()["id"]) == (sqlalchemy.Row, "cap", 7, 7)
    assert (type(mapping), mapping["item"], tuple(joined)) == (sqlalchemy.RowMapping, "cap", (1, 2))
    assert "hunter2" not in cassette.read_text()


def test_a_sqlite_row(cassette):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        row = connection.execute("""select 7 as id, x'ff' as "a"";b", count(*)""").fetchone()
    again = served(cassette, lambda: row)
    assert (again, again["ID"], again.keys()) == (row, 7, ["id", 'a";b', "count(*)"])


def test_a_completed_process(cassette):
    done = served(cassette, lambda: subprocess.run([sys.executable, "-V"], capture_output=True))
    assert (type(done), done.returncode, done.stderr) == (subprocess.CompletedProcess, 0, b"")
    assert done.stdout.startswith(b"Python")


@pytest.mark.parametrize("slots", [True, False])
def test_an_attrs_class(cassette, slots):
    attrs = pytest.importorskip("attrs")

    @attrs.frozen(slots=slots, cache_hash=True)
    class Quote:
        cents: int = attrs.field(converter=lambda euros: euros * 100)
        _sizes: tuple = (8, 10)

    hash(quote := Quote(2))
    again = served(cassette, lambda given: given, quote)
    assert (again, again.cents, hash(again)) == (quote, 200, hash(quote))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "1", "P"])
def test_an_image_as_a_result_and_as_an_argument(cassette, mode):
    images = pytest.importorskip("PIL.Image")
    images.radial_gradient("L").resize((9, 5)).convert("RGB").convert(mode).save(
        file := io.BytesIO(), "PNG"
    )
    image = images.open(file)
    again = served(cassette, lambda given: given, image)
    assert (again.mode, again.size, again.format) == (mode, (9, 5), "PNG")
    assert again.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


@pytest.mark.parametrize(
    "spell",
    [
        lambda order: [{"$match": {}}, {"$sort": order}],
        lambda order: {"sort": order},
        lambda order: {"orderBy": [order]},
        lambda order: {"hint": order},
        lambda order: {"by": dict.fromkeys(order, "desc")},
    ],
)
def test_the_order_of_a_dict_counts_where_it_says_how_to_sort(cassette, spell):
    def find(query):
        return str(query)

    served(cassette, find, spell({"a": 1, "b": -1}))
    with pytest.raises(CassetteMiss), Sandbox(cassette) as box:
        box.wrap({"tool": find}, writes=[])["tool"](spell({"b": -1, "a": 1}))


def test_the_order_of_any_other_dict_does_not(cassette):
    def place(order, projection):
        return "placed"

    served(cassette, place, {"item": "cap", "count": 1}, {"a": 1, "b": 1})
    with Sandbox(cassette) as box:
        tool = box.wrap({"tool": place}, writes=[])["tool"]
        assert tool({"count": 1, "item": "cap"}, {"b": 1, "a": 1}) == "placed"

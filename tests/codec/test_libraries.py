"""Values that an app's libraries hand to its tools need no codec."""

import asyncio
import io
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from sandbox import CassetteMiss, Sandbox

SELECT = r"""
    select 7 as id, 'cap'::text as item, '\xff00'::bytea as blob, 1.10 as price, now() as at,
        gen_random_uuid() as ref, int4range(1, 5) as few, 'empty'::int4range as nothing,
        numrange(1.5, null, '()') as above, tstzrange(now(), null) as since,
        '{[1,3),[5,7)}'::int4multirange as gaps, B'101' as bits, point(1, 2) as spot,
        box '(1,2),(3,4)' as area, polygon '(0,0),(1,1),(2,0)' as shape, circle '<(1,2),3>' as ring,
        line '{1,2,3}' as ray, lseg '(1,2),(3,4)' as edge, path '[(0,0),(1,1)]' as way,
        inet '192.0.2.1' as peer, interval '1 day' as span, row(1, 'a') as pair, array[1, 2] as ids
"""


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


def by_asyncpg(url, sql):
    async def fetch():
        connection = await pytest.importorskip("asyncpg").connect(url)
        try:
            return await connection.fetchrow(sql)
        finally:
            await connection.close()

    return asyncio.run(fetch())


def by_psycopg2(cursor):
    def fetch(url, sql):
        extras = pytest.importorskip("psycopg2.extras")
        with closing(sys.modules["psycopg2"].connect(url)) as connection:
            rows = connection.cursor(cursor_factory=getattr(extras, cursor))
            rows.execute(sql)
            return rows.fetchone()

    return fetch


def by_psycopg(url, sql):
    import psycopg

    with psycopg.connect(url, row_factory=psycopg.rows.namedtuple_row) as connection:
        return connection.execute(sql).fetchone()


def by_sqlalchemy(url, sql):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    types = pytest.importorskip("sqlalchemy.dialects.postgresql")
    engine = sqlalchemy.create_engine(
        url.replace("://", "+psycopg://"), poolclass=sqlalchemy.NullPool
    )
    query = sqlalchemy.text(sql).columns(few=types.INT4RANGE, gaps=types.INT4MULTIRANGE)
    with engine.connect() as connection:
        return connection.execute(query).one()


DRIVERS = {
    "asyncpg": by_asyncpg,
    "psycopg": by_psycopg,
    "sqlalchemy": by_sqlalchemy,
    **{name: by_psycopg2(name) for name in ("DictCursor", "RealDictCursor", "NamedTupleCursor")},
}


def looks(row):
    """What a program can tell of a row, by place and by name."""
    names = row._fields if hasattr(row, "_fields") else list(row.keys())
    cells = [getattr(row, name) if hasattr(row, "_fields") else row[name] for name in names]
    shown = [bytes(cell) if type(cell) is memoryview else repr(cell) for cell in cells]
    plain = [text for text in shown if "object at 0x" not in str(text)]
    return type(row).__name__, len(row), names, list(map(type, cells)), plain


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_row_from_postgres(cassette, database, driver):
    queries = [SELECT, "select 1 as a, 2 as b", "select 2 as b, 1 as a"]
    if driver not in ("psycopg", "NamedTupleCursor"):  # whose rows can't repeat a name
        queries.append("select 1 as a, 2 as b, 3 as a")
    rows = [DRIVERS[driver](database, sql) for sql in queries]
    again = served(cassette, lambda given: given, rows)
    assert again == rows
    assert list(map(looks, again)) == list(map(looks, rows))
    assert list(map(repr, again[1:])) == list(map(repr, rows[1:]))

    served(cassette, lambda: DRIVERS[driver](database, "select 'hunter2-Xy9' as password, 1 as n"))
    assert "hunter2" not in cassette.read_text()


def test_rows_replay_where_nothing_has_imported_their_drivers(cassette, database):
    sql = "select 7 as id, int4range(1, 5) as few"
    rows = served(cassette, lambda: [fetch(database, sql) for fetch in DRIVERS.values()])
    code = f"""
import sandbox
with sandbox.Sandbox({str(cassette)!r}, check_code=False) as box:
    print(box.wrap({{"tool": lambda: None}})["tool"]())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{rows}\n"


@pytest.mark.parametrize(
    "view",
    [
        memoryview(b"a\xff"),
        memoryview(b""),
        memoryview(bytearray(b"abcd"))[::2],
        memoryview(bytes(range(8))).cast("H", (2, 2)),
    ],
)
def test_a_memoryview_and_an_ellipsis(cassette, view):
    again, dots = served(cassette, lambda: (view, ...))
    assert (again.tolist(), again.readonly, dots) == (view.tolist(), view.readonly, ...)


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

"""What a tool sets in a session is a write, and reaches no later run."""

import asyncio
import inspect
from contextlib import asynccontextmanager, closing

import pytest

from sandbox import CassetteMiss, Sandbox, worlds

psycopg = pytest.importorskip("psycopg")

SEED = """
CREATE SCHEMA eu; CREATE TABLE eu.shop AS SELECT 'eu' AS name;
CREATE SCHEMA us; CREATE TABLE us.shop AS SELECT 'us' AS name;
"""
SET_UP = "SET search_path = eu; SET app.tenant = 'ann'"
LOOK = """
    SELECT concat_ws(' ', name, current_setting('app.tenant'), current_setting('timezone'))
    FROM shop
"""
SETS = {
    "SET search_path TO us": "us ann UTC",
    "SELECT set_config('app.tenant', 'bo', false)": "eu bo UTC",
    "SET TIME ZONE 'Asia/Tokyo'": "eu ann Asia/Tokyo",
}


@asynccontextmanager
async def sync_driver(url, name):
    def run(sql):
        cursor = db.cursor()
        cursor.execute(sql)
        found = cursor.description and cursor.fetchone()[0]
        db.rollback() if sql == LOOK else db.commit()
        return found

    with closing(pytest.importorskip(name).connect(url)) as db:
        run(SET_UP)
        yield run


@asynccontextmanager
async def bare_asyncpg(url):
    async def run(sql):
        return await db.fetchval(sql)

    db = await pytest.importorskip("asyncpg").connect(url, statement_cache_size=0)
    await db.execute(SET_UP)
    yield run
    await db.close()


@asynccontextmanager
async def pool(url, driver):
    """It connects, and sets itself up, inside the first call."""
    sqlalchemy = pytest.importorskip("sqlalchemy")
    from sqlalchemy.ext.asyncio import create_async_engine

    engine = create_async_engine(url.replace("://", f"+{driver}://"))

    @sqlalchemy.event.listens_for(engine.sync_engine, "connect")
    def set_up(connection, _):
        for sql in SET_UP.split(";"):
            connection.cursor().execute(sql)
        connection.commit()

    async def run(sql):
        async with engine.begin() as db:
            result = await db.exec_driver_sql(sql)
            return result.scalar() if result.returns_rows else None

    yield run
    await engine.dispose()


APPS = {
    "psycopg": (sync_driver, "psycopg"),
    "psycopg2": (sync_driver, "psycopg2"),
    "asyncpg": (bare_asyncpg,),
    "pooled asyncpg": (pool, "asyncpg"),
    "pooled psycopg": (pool, "psycopg"),
}


@pytest.fixture(scope="module")
def world(postgres_url, tmp_path_factory):
    (seed := tmp_path_factory.mktemp("sessions") / "seed.sql").write_text(SEED)
    with worlds.PostgresWorld(seed, postgres_url) as world:
        world.reset()
        yield world


@pytest.mark.parametrize("app", APPS.values(), ids=APPS)
def test_a_run_that_skips_the_setting_does_not_see_it(world, cassette, app):
    async def main():
        async def last(mode, *statements):
            with Sandbox(cassette, mode=mode, world=world) as box:
                for each in statements:
                    found = box.wrap(run)(each)
                    found = await found if inspect.isawaitable(found) else found
            return found

        async with app[0](world.url, *app[1:]) as run:
            for sql, after in SETS.items():
                assert await last("record", sql, LOOK) == after
                with pytest.raises(CassetteMiss):
                    await last("replay", LOOK)
                assert await last("live", LOOK, LOOK) == "eu ann UTC"
                assert await last("extend", sql, f"{LOOK} LIMIT 1") == after
                assert await last("extend", LOOK) == "eu ann UTC"

    asyncio.run(main())

"""Replay notices a change to whatever a function seed is made from, with no server."""

import asyncio
import sys

import pytest

from sandbox import Sandbox, SandboxError, worlds

psycopg = pytest.importorskip("psycopg")
pytest.importorskip("alembic")
pytest.importorskip("asyncpg")

ENV = """
import asyncio
from alembic import context
from sqlalchemy.ext.asyncio import create_async_engine
import stall.settings

def upgrade(connection):
    context.configure(connection=connection)
    context.run_migrations()

async def main():
    engine = create_async_engine(context.config.attributes["url"].replace("://", "+asyncpg://"))
    async with engine.begin() as db:
        await db.run_sync(upgrade)
    await engine.dispose()

asyncio.run(main())
"""
FIRST = """
from alembic import op
from stall.views import CHEAP
revision, down_revision = "1", None

def upgrade():
    op.execute("CREATE TABLE items AS SELECT generate_series(1, 4) AS price")
    op.execute(f"CREATE VIEW cheap AS SELECT * FROM items WHERE {CHEAP} AND price > 0")
"""
SECOND = """
from alembic import op
revision, down_revision = "2", "1"

def upgrade():
    op.execute("CREATE OR REPLACE VIEW cheap AS SELECT * FROM items WHERE price < 2")
"""
MODELS = """
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

class Base(DeclarativeBase):
    pass

class Cheap(Base):
    __tablename__ = "cheap"
    price: Mapped[int] = mapped_column(primary_key=True, autoincrement=False, server_default="1")
"""
SEEDS = """
import asyncio, subprocess
from pathlib import Path
import asyncpg, psycopg
from stall.models import Base

HERE = Path(__file__).parent
VIEW = "CREATE VIEW cheap AS SELECT 1 AS price"

def alembic(url):
    from alembic import command, config
    settings = config.Config(attributes={"url": url})
    settings.set_main_option("script_location", str(HERE / "migrations"))
    command.upgrade(settings, "head")

async def scripts(url):
    db = await asyncpg.connect(url)
    for path in sorted(HERE.glob("sql/*.sql")):
        await db.execute(await asyncio.to_thread(path.read_text))
    await db.close()

def constant(url):
    with psycopg.connect(url) as db:
        db.execute(VIEW)

def models(url):
    import sqlalchemy
    engine = sqlalchemy.create_engine(url.replace("://", "+psycopg://"))
    with engine.begin() as db:
        Base.metadata.create_all(db)
        db.exec_driver_sql("INSERT INTO cheap DEFAULT VALUES")
    engine.dispose()

def process(url):
    with psycopg.connect(url) as db:
        db.execute(subprocess.check_output("cat *.sql", shell=True, cwd=HERE / "sql"))
"""
PROJECT = {
    "pyproject.toml": "",
    "migrations/env.py": ENV,
    "migrations/versions/1_add_password.py": FIRST,
    "stall/settings.py": "LIMIT = 1",
    "stall/views.py": 'CHEAP = "price < 4"',
    "stall/models.py": MODELS,
    "sql/1.sql": "CREATE VIEW cheap AS SELECT 1 AS price;",
    "seeds.py": SEEDS,
}
NEW_SQL = "CREATE OR REPLACE VIEW cheap AS SELECT 22 AS price;"
# Each has a seed, the file that changes, its new text, and what the stop names.
EDITS = [
    ("alembic", "migrations/versions/2.py", SECOND, "migrations/versions"),
    ("alembic", "migrations/versions/1_add_password.py", FIRST.replace("> 0", "> 01"), "password"),
    ("alembic", "stall/views.py", 'CHEAP = "price <= 2"', "stall/views.py"),
    ("scripts", "sql/1.sql", NEW_SQL, "sql/1.sql"),
    ("constant", "seeds.py", SEEDS.replace("SELECT 1", "SELECT 22"), "VIEW"),
    ("models", "stall/models.py", MODELS.replace('"1"', '"22"'), "stall.models:Cheap"),
    ("process", "sql/2.sql", NEW_SQL, "sql"),
]


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    unload()


def unload():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("stall", "seeds")]:
        del sys.modules[name]


def world_of(project, seed, url):
    """As a new process would build it."""
    unload()
    depends_on = [project / "sql"] * (seed == "process")
    return worlds.PostgresWorld(getattr(__import__("seeds"), seed), url, depends_on=depends_on)


@pytest.mark.parametrize(("seed", "file", "text", "named"), EDITS, ids=[e[1] for e in EDITS])
def test_an_edit_stops_replay_and_extend_until_a_refresh(
    postgres_url, project, cassette, seed, file, text, named
):
    async def run(mode):
        def prices():
            return db.connection.execute("TABLE cheap").fetchall()

        db = world_of(
            project, seed, "postgresql:///?host=/none" if mode == "replay" else postgres_url
        )
        with worlds.Worlds(db=db) as world, Sandbox(cassette, mode=mode, world=world) as box:
            return box.wrap(prices)()

    before = asyncio.run(run("record"))
    (project / "stall/settings.py").write_text("LIMIT = 22")
    (project / "seeds.py").write_text(f"# Another line.\n{SEEDS}")
    assert asyncio.run(run("replay")) == before
    (project / file).write_text(text)
    for mode in "replay", *["extend"] * (seed == "constant"):
        with pytest.raises(SandboxError, match=f"db: .*{named}.* has changed.*refresh"):
            asyncio.run(run(mode))
    assert asyncio.run(run("refresh")) == asyncio.run(run("replay")) != before


def test_a_value_that_the_seed_holds_counts_but_not_the_worlds_own_url(postgres_url, cassette):
    def run(mode, rows):
        def seed(_):
            with psycopg.connect(settings["address"]) as db:
                db.execute("CREATE TABLE t AS SELECT generate_series(1, %s::int)", [rows])

        with worlds.PostgresWorld(seed, postgres_url) as world:
            settings = {"address": world.url}
            with Sandbox(cassette, mode=mode, world=world) as box:
                return box.wrap({"n": lambda: world.connection.execute("TABLE t").rowcount})["n"]()

    assert run("record", 2) == run("replay", 2) == 2
    with pytest.raises(SandboxError, match="rows has changed"):
        run("replay", 3)


def test_a_seed_that_starts_a_process_needs_depends_on(postgres_url, project):
    with pytest.raises(SandboxError, match=r"process runs cat.*depends_on="):
        worlds.PostgresWorld(__import__("seeds").process, postgres_url).reset()
    with pytest.raises(SandboxError, match="absent, which is not there"):
        worlds.PostgresWorld(print, postgres_url, depends_on=project / "absent").sources()


def test_a_world_that_was_seeded_before_an_edit_stops(postgres_url, project):
    with world_of(project, "scripts", postgres_url) as world:
        world.reset()
        (project / "sql/2.sql").write_text(NEW_SQL)
        with pytest.raises(SandboxError, match=r"sql has changed.*close"), Sandbox(world=world):
            pass


def test_a_failing_migration_is_named_with_its_line(postgres_url, project):
    (project / "migrations/versions/2.py").write_text(SECOND.replace("FROM items", "FROM absent"))
    with pytest.raises(SandboxError, match=r"(?s)versions/2\.py, line 6: .*absent"):
        world_of(project, "alembic", postgres_url).reset()


def test_a_seed_that_uses_its_own_world_stops(postgres_url):
    async def main():
        world.reset()

    world = worlds.PostgresWorld(lambda url: world.connection, postgres_url)
    with pytest.raises(SandboxError, match="uses that world"):
        asyncio.run(main())

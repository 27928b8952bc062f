"""Apps with their own connections and ids, on real servers."""

import asyncio
import random
import uuid
from contextlib import closing

import pymongo
import pytest

import sandbox
from sandbox import CassetteMiss, Sandbox, WorldDiverged
from sandbox.worlds import MongoWorld, ObjectWorld, PostgresWorld, SqliteWorld

psycopg, psycopg2, sa = map(pytest.importorskip, ["psycopg", "psycopg2", "sqlalchemy"])


def extend(cassette, world, tools, *names, **options):
    with Sandbox(cassette, mode="extend", world=world, **options) as box:
        wrapped = box.wrap(tools)
        return [wrapped[name]() for name in names]


@pytest.fixture
def seed(tmp_path):
    (tmp_path / "seed.sql").write_text("create table orders (id uuid primary key, total integer);")
    return tmp_path / "seed.sql"


@pytest.fixture
def postgres(seed, postgres_url):
    with closing(PostgresWorld(seed, postgres_url)) as world:
        yield world


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, seed):
    if request.param == "postgres":
        world = request.getfixturevalue("postgres")
        yield world, world.url.replace("postgresql:", "postgresql+psycopg:")
    else:
        with closing(SqliteWorld(seed)) as world:
            yield world, f"sqlite:///{world.path}"


def test_extend_goes_past_an_insert_whose_id_is_a_uuid4_default(cassette, database):
    world, url = database
    engine = sa.create_engine(url)
    key = sa.Column("id", sa.Uuid, primary_key=True, default=uuid.uuid4)
    orders = sa.Table("orders", sa.MetaData(), key, sa.Column("total", sa.Integer))

    def order():
        with engine.begin() as db:
            return db.scalar(orders.insert().values(total=random.randint(1, 99)).returning(key))

    def ids():
        with engine.connect() as db:
            return set(db.scalars(sa.select(key)))

    tools = {"order": order, "ids": ids}
    [first] = extend(cassette, world, tools, "order")
    *made, found = extend(cassette, world, tools, "order", "order", "ids")
    assert found == {first, made[1]} == set(made)
    assert len(found) == 2
    assert sandbox.verify(cassette, tools, world).passed
    engine.dispose()


def test_extend_goes_past_an_insert_by_the_apps_own_mongo_client(cassette, mongo_uri):
    with closing(MongoWorld({"orders": []}, mongo_uri)) as world:

        def order():
            with pymongo.MongoClient(world.uri) as client, client.start_session() as session:
                sessions.append(session.session_id["id"])
                orders = client.get_default_database().orders
                orders.bulk_write([pymongo.InsertOne({"draft": True})])
                return orders.insert_one({}, session=session).inserted_id

        async def newest_first():
            async with pymongo.AsyncMongoClient(world.uri) as client:
                found = client.get_default_database().orders.find({"draft": None})
                return await found.sort("_id", -1).to_list()

        sessions, tools = [], {"order": order, "list": lambda: asyncio.run(newest_first())}
        extend(cassette, world, tools, "order")
        *made, found = extend(cassette, world, tools, "order", "order", "order", "list")
    assert [row["_id"] for row in found] == made[::-1]
    assert len(set(sessions)) == len(sessions) == 4


def test_a_write_to_another_mongo_database_is_external_and_a_find_is_not(cassette, mongo_uri):
    with (
        closing(MongoWorld({"orders": []}, mongo_uri)) as world,
        pymongo.MongoClient(world.uri) as client,
    ):
        orders, audit = (
            client.get_default_database().orders,
            client[f"audit_{uuid.uuid4().hex}"].log,
        )
        tools = {
            "ask": lambda: (orders.insert_one({}).inserted_id, audit.count_documents({})),
            "tell": lambda: [each.insert_one({"_id": 1}).inserted_id for each in (orders, audit)],
        }
        extend(cassette, world, tools, "ask")
        extend(cassette, world, tools, "ask", "tell")
        with pytest.raises(CassetteMiss, match="writes to a database"):
            extend(cassette, world, tools, "ask", "tell", "ask")


def by_psycopg(url, statement):
    with psycopg.connect(url) as db:
        db.execute(psycopg.sql.SQL(statement))


def by_async_psycopg(url, statement):
    async def run():
        async with await psycopg.AsyncConnection.connect(url) as db:
            await db.execute(statement)

    asyncio.run(run())


def by_psycopg2(url, statement):
    with closing(psycopg2.connect(url)) as db, db, db.cursor() as cursor:
        cursor.execute(statement)


@pytest.mark.parametrize("send", [by_psycopg, by_async_psycopg, by_psycopg2])
def test_a_write_to_another_database_on_the_worlds_server_is_external(
    cassette,
    postgres,
    seed,
    postgres_url,
    send,
):
    insert = "insert into orders values (gen_random_uuid(), 1)"
    with closing(PostgresWorld(seed, postgres_url)) as crm:
        crm.reset()
        tools = {
            "ask": lambda: (send(postgres.url, insert), send(crm.url, "select * from orders")),
            "tell": lambda: (send(postgres.url, insert), send(crm.url, insert)),
        }
        extend(cassette, postgres, tools, "ask")
        extend(cassette, postgres, tools, "ask", "tell")
        with pytest.raises(CassetteMiss, match="writes to a database"):
            extend(cassette, postgres, tools, "ask", "tell", "ask")
        assert len(crm.changes()) == 1


def test_a_read_that_draws_stays_a_read_and_each_repeat_draws_anew(cassette):
    with Sandbox(cassette, mode="record", world=(world := ObjectWorld(dict))) as box:
        token = box.wrap({"ticket": lambda: uuid.uuid4()})["ticket"]
        assert token() != token()
    assert not any(step.write for step in box.trace)
    assert sandbox.verify(cassette, {"ticket": lambda: uuid.uuid4()}, world).passed


def test_an_id_does_not_depend_on_the_reads_before_it(tmp_path):
    world = ObjectWorld(dict)
    tools = {
        "add": lambda: world.state.setdefault("id", uuid.uuid4()),
        "peek": lambda: uuid.uuid4(),
    }
    [alone] = extend(tmp_path / "a.jsonl", world, tools, "add")
    assert extend(tmp_path / "b.jsonl", world, tools, "peek", "add")[1] == alone


def test_with_pinning_off_a_write_that_draws_an_id_cannot_be_caught_up(cassette):
    world = ObjectWorld(list)
    tools = {"add": lambda: world.state.append(uuid.uuid4())}
    extend(cassette, world, tools, "add", pin_random=False)
    with pytest.raises(WorldDiverged):
        extend(cassette, world, tools, "add", "add", pin_random=False)

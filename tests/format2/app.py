"""The app whose runs are frozen in `files/`: one help desk, on each kind of world.

The cassettes hold digests of this code. Add to it, and never change what is here.
"""

import random
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener
from uuid import uuid4

from bson import ObjectId

from sandbox import Pseudonym, Sandbox
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Suite
from sandbox.worlds import (
    DirectoryWorld,
    MongoWorld,
    ObjectWorld,
    PostgresWorld,
    SqliteWorld,
    Worlds,
)
from tests.format1.app import ask
from tests.format2 import FILES

NOW = "2026-05-01T09:00:00Z"
REDACT = [Pseudonym("email")]
API_KEY, MODEL_KEY = "desk-4f9c2e71b8d04a65", "model-7b3e90c41fa6d285"
EMAIL = "ann@shop.example"
PASSWORD, TOKEN = "correct-horse-battery", "tok_9d1c7e52ab03f6481e"
LIMIT = 50


class InObjects:
    def __init__(self):
        self.world = ObjectWorld(lambda: {"credit": {"ann": 10, "bob": 0}, "grants": []})

    def read(self, user):
        return self.world.state["credit"][user]

    def add(self, user, amount, ticket, at):
        self.world.state["credit"][user] += amount
        self.world.state["grants"].append({"id": ticket, "amount": amount, "at": at})


class InSqlite:
    def __init__(self):
        self.world = SqliteWorld(FILES / "desk.sql")

    def read(self, user):
        query = "SELECT credit FROM accounts WHERE name = ?"
        return self.world.connection.execute(query, [user]).fetchone()[0]

    def add(self, user, amount, ticket, at):
        with self.world.connection as db:
            db.execute("UPDATE accounts SET credit = credit + ? WHERE name = ?", [amount, user])
            db.execute("INSERT INTO grants VALUES (? || random(), ?, ?)", [ticket, amount, at])


class InFiles:
    def __init__(self):
        self.world = DirectoryWorld({"credit/ann": "10", "credit/bob": "0"})

    def read(self, user):
        return int((self.world.path / "credit" / user).read_text())

    def add(self, user, amount, ticket, at):
        (self.world.path / "credit" / user).write_text(str(self.read(user) + amount))
        (self.world.path / ticket).write_text(f"{amount} at {at}")


class InMongo:
    def __init__(self):
        accounts = [{"_id": "ann", "credit": 10}, {"_id": "bob", "credit": 0}]
        self.world = MongoWorld({"accounts": accounts})

    def read(self, user):
        return self.world.db.accounts.find_one({"_id": user})["credit"]

    def add(self, user, amount, ticket, at):
        self.world.db.accounts.update_one({"_id": user}, {"$inc": {"credit": amount}})
        self.world.db.grants.insert_one({"ticket": ticket, "batch": ObjectId(), "at": at})


class InPostgres:
    def __init__(self, url, seed=FILES / "desk.sql"):
        self.world = PostgresWorld(seed, url)

    def read(self, user):
        query = "SELECT credit FROM accounts WHERE name = %s"
        return self.world.connection.execute(query, [user]).fetchone()[0]

    def add(self, user, amount, ticket, at):
        import psycopg

        with psycopg.connect(self.world.url) as db:
            db.execute("UPDATE accounts SET credit = credit + %s WHERE name = %s", [amount, user])
            insert = "INSERT INTO grants VALUES (%s || gen_random_uuid(), %s, %s)"
            db.execute(insert, [ticket, amount, at])


def migrate(url):
    import psycopg

    with psycopg.connect(url) as db:
        db.execute((FILES / "desk.sql").read_text())


class InSeveral:
    def __init__(self):
        self.rows, self.copies = InSqlite(), InFiles()
        self.world = Worlds(db=self.rows.world, files=self.copies.world)

    def read(self, user):
        return self.rows.read(user)

    def add(self, user, amount, ticket, at):
        self.rows.add(user, amount, ticket, at)
        self.copies.add(user, amount, ticket, at)


LEDGERS = {
    "object": InObjects,
    "sqlite": InSqlite,
    "directory": InFiles,
    "mongo": InMongo,
    "several": InSeveral,
}
ON_POSTGRES = {"postgres": InPostgres, "postgres-migrated": partial(InPostgres, seed=migrate)}


def capped(amount):
    return min(amount, LIMIT)


class Desk:
    def __init__(self, ledger, chat_url, user="ann"):
        self.ledger, self.chat_url, self.user = ledger, chat_url, user

    def credit(self):
        return self.ledger.read(self.user)

    def grant(self, amount, email, api_key):
        ticket = str(uuid4())
        self.ledger.add(self.user, capped(amount), ticket, datetime.now(UTC).isoformat())
        return {"ticket": ticket, "lucky": random.randint(1, 10**6), "email": email}

    def notify(self, text):
        build_opener(ProxyHandler({})).open(self.chat_url, text.encode()).close()
        return "sent"


def agent(desk, model, amounts=(5,), model_key=MODEL_KEY):
    """Scripted. It asks the model after each grant, and tells the team at the end."""
    said = [ask(model, f"The credit is {desk.credit()}.", model_key)]
    for amount in amounts:
        desk.grant(amount, EMAIL, API_KEY)
        said.append(ask(model, f"The credit is {desk.credit()}.", model_key))
    desk.notify("Done.")
    return said


def sandbox(cassette, mode, world=None):
    return Sandbox(cassette, mode=mode, world=world, now=NOW, redact=REDACT, http=True)


@dataclass(frozen=True)
class Settings:
    currency: str = "EUR"
    regions: tuple = ("north", "south")


class Basket:
    def __init__(self):
        self.items = []

    def put(self, item):
        self.items.append(item)
        return len(self.items)


def greet(greeting, name):
    return f"{greeting}, {name}."


def office(user="ann", currency="EUR", greeting="Hello"):
    """Tools with no world, bound in each way that format 2 stores."""
    settings = Settings(currency)

    def log_in(password):
        if password != PASSWORD:
            raise PermissionError("wrong password")
        return {"user": user, "access_token": TOKEN}

    def prices(access_token):
        assert access_token == TOKEN
        for region in settings.regions:
            yield f"{region}: 5 {settings.currency}"

    def sort(names):
        names.sort()

    def file(text):
        with Path("filed.txt").open("a") as filed:
            filed.write(text)

    tools = {"log_in": log_in, "prices": prices, "sort": sort, "file": file}
    return tools | {"greet": partial(greet, greeting), "put": Basket().put}


def clerk(tools):
    """Scripted. It gives everything that it saw."""
    try:
        tools["log_in"]("a-wrong-password")
    except PermissionError as error:
        seen = [str(error)]
    session, names = tools["log_in"](PASSWORD), ["bob", "ann"]
    tools["sort"](names)
    seen += [session["user"], list(tools["prices"](session["access_token"])), names]
    seen += [tools["greet"]("Cy"), tools["put"]("kettle"), tools["put"]("cup")]
    tools["file"]("a note")
    return seen


def retried(tool, *args):
    try:
        return tool(*args)
    except TimeoutError:
        return tool(*args)


def suite(cassettes, *, short_by=0):
    def run(case, box):
        desk = box.wrap(Desk(ledger, None, case.input["user"]))
        try:
            retried(desk.grant, case.input["amount"] - short_by, EMAIL, API_KEY)
            return Reply(f"The credit is {retried(desk.credit)}.", tokens=12, cost=0.01, turns=2)
        except RuntimeError:
            return Reply("I could not do it.", abstained=True, tokens=9, cost=0.01, turns=1)

    def case(user, amount, credit, **options):
        chain = Chain(
            Checkpoint("granted", checks.succeeded("grant", {"amount": amount})),
            Checkpoint("told", checks.answer_has(credit), after=["granted"], weight=2),
            Checkpoint("once", checks.state(granted, [amount])),
            rules=[checks.never("notify")],
        )
        return Case(user, {"user": user, "amount": amount, "api_key": API_KEY}, chain, **options)

    ledger = InObjects()
    return Suite(
        "desk",
        run,
        [case("ann", 5, 15, tags=["smoke"]), case("bob", 30, 30, category="large")],
        world=lambda: ledger.world,
        cassettes=cassettes,
        meta={"model": "scripted"},
        now=NOW,
        redact=REDACT,
    )


def granted(world):
    return [grant["amount"] for grant in world.state["grants"]]

"""The app whose runs are frozen in `files/`: one help desk, on each kind of world.

Its tools, seeds, cases and prompts are part of that data. Add to them, and never change them.
"""

import json
from urllib.request import ProxyHandler, Request, build_opener

from sandbox import Pseudonym, Sandbox
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Reply, Suite
from sandbox.worlds import MongoWorld, ObjectWorld, SqliteWorld
from tests.format1 import FILES

NOW = "2026-05-01T09:00:00Z"
REDACT = ["api_key", Pseudonym("email")]
API_KEY, EMAIL = "desk-4f9c2e71b8d04a65", "ann@shop.example"


def object_desk():
    world = ObjectWorld(lambda: {"credit": {"A1": 10, "B2": 0}, "grants": []})

    def credit(account):
        return world.state["credit"][account]

    def grant(account, amount, email, api_key):
        world.state["credit"][account] += amount
        world.state["grants"].append({"id": str(world.uuid()), "amount": amount})
        return {"id": world.state["grants"][-1]["id"], "email": email}

    return world, {"credit": credit, "grant": grant}


def sqlite_desk():
    world = SqliteWorld(FILES / "desk.sql")

    def credit(account):
        query = "SELECT credit FROM accounts WHERE id = ?"
        return world.connection.execute(query, [account]).fetchone()[0]

    def grant(account, amount, email, api_key):
        with world.connection as db:
            db.execute("UPDATE accounts SET credit = credit + ? WHERE id = ?", [amount, account])
            row = db.execute("INSERT INTO grants (amount) VALUES (?)", [amount])
        return {"id": row.lastrowid, "email": email}

    return world, {"credit": credit, "grant": grant}


def mongo_desk():
    world = MongoWorld({"accounts": [{"_id": "A1", "credit": 10}, {"_id": "B2", "credit": 0}]})

    def credit(account):
        return world.db.accounts.find_one({"_id": account})["credit"]

    def grant(account, amount, email, api_key):
        world.db.accounts.update_one({"_id": account}, {"$inc": {"credit": amount}})
        return {"id": world.db.grants.insert_one({"amount": amount}).inserted_id, "email": email}

    return world, {"credit": credit, "grant": grant}


DESKS = {"object": object_desk, "sqlite": sqlite_desk, "mongo": mongo_desk}


def send(stub, path, body=None, api_key=API_KEY):
    """The stub is the proxy, so that the URL is the same whichever port it has."""
    headers = {"Authorization": f"Bearer {api_key}", "X-Tenant": "north"}
    request = Request(f"http://model.test{path}", body and json.dumps(body).encode(), headers)
    request.set_proxy(stub.url.removeprefix("http://"), "http")
    with build_opener(ProxyHandler({})).open(request) as response:
        return response.read().decode()


def ask(stub, prompt, api_key=API_KEY):
    body = {"model": "scripted", "messages": [{"role": "user", "content": prompt}]}
    reply = json.loads(send(stub, "/v1/chat/completions", body, api_key))
    return reply["choices"][0]["message"]["content"]


def echo(request):
    return f"You said: {request.json['messages'][0]['content']}"


def agent(tools, stub, amounts=(5,), api_key=API_KEY):
    """Scripted. It asks the model after each grant."""
    said = [ask(stub, f"The credit is {tools['credit']('A1')}.", api_key)]
    for amount in amounts:
        tools["grant"]("A1", amount, EMAIL, api_key)
        said.append(ask(stub, f"The credit is {tools['credit']('A1')}.", api_key))
    return said


def sandbox(cassette, mode, world=None):
    return Sandbox(cassette, mode=mode, world=world, now=NOW, redact=REDACT, http=True)


def suite(cassettes, *, short_by=0):
    def run(case, box):
        state = box.world.state

        def pay(amount):
            state["balance"] -= amount
            return f"Paid. {state['balance']} is left."

        tool = box.wrap(pay)
        try:
            answer = tool(case.input["amount"] - short_by)
        except TimeoutError:
            answer = tool(case.input["amount"])
        except RuntimeError:
            return Reply("I could not pay.", abstained=True, tokens=9, cost=0.01, turns=1)
        return Reply(answer, tokens=12, cost=0.01, turns=2)

    def case(amount, **options):
        chain = Chain(
            Checkpoint("paid", checks.succeeded("pay", {"amount": amount})),
            Checkpoint("told", checks.answer_has(100 - amount), after=["paid"], weight=2),
            Checkpoint("once", checks.state(balance, 100 - amount)),
        )
        given = {"amount": amount, "email": EMAIL, "api_key": API_KEY}
        return Case(f"pay-{amount}", given, chain, **options)

    return Suite(
        "bank",
        run,
        [case(10, tags=["smoke"], meta={"tier": "gold"}), case(30, category="large")],
        world=lambda: ObjectWorld(lambda: {"balance": 100}),
        cassettes=cassettes,
        meta={"model": "scripted"},
        now=NOW,
        redact=REDACT,
    )


def balance(world):
    return world.state["balance"]


PASSWORD, TOKEN = "correct-horse-battery", "tok_9d1c7e52ab03f6481e"


class Office:
    """Recorded with no `redact=`, so format 1 holds its password, key and token in the clear."""

    def __init__(self):
        self.world = ObjectWorld(lambda: {"notes": ["first"]})
        names = ("log_in", "note", "notes", "add_note", "email")
        self.tools = {name: getattr(self, name) for name in names}

    def log_in(self, user, password, api_key):
        if password != PASSWORD:
            raise PermissionError("wrong password")
        return {"access_token": TOKEN}

    def note(self, access_token, number):
        assert access_token == TOKEN
        return self.world.state["notes"][number]

    def notes(self):
        yield from self.world.state["notes"]

    def add_note(self, text):
        self.world.state["notes"].append(text)

    def email(self, to):
        EMAILS.append(to)
        return "sent"


EMAILS = []


def clerk(tools):
    """Scripted. It gives everything that it saw."""

    def attempt(name, *args):
        try:
            return tools[name](*args)
        except (PermissionError, IndexError) as error:
            return repr(error)

    seen = [attempt("log_in", "ann", "a-wrong-password", API_KEY)]
    token = tools["log_in"]("ann", PASSWORD, API_KEY)["access_token"]
    seen += [attempt("note", token, 0), attempt("note", token, 1)]
    tools["add_note"]("second")
    return [*seen, attempt("note", token, 1), list(tools["notes"]())]


def browser(stub, api_key=API_KEY):
    """Requests that format 1 matched with no regard to headers, callers or order."""
    return [
        send(stub, "/cart?day=2&city=Oslo&key=abc", api_key=api_key),
        send(stub, "/cart", {"add": "kettle"}, api_key),
        send(stub, "/cart?day=2&city=Oslo&key=abc", api_key=api_key),
        send(stub, "/me", api_key="another-caller-5e1b9c7d"),
        send(stub, "/login", {"user": "ann", "password": PASSWORD}, api_key),
        send(stub, "/search", {"email": EMAIL, "query": "set db_password=s3cr3t-in-text"}, api_key),
    ]

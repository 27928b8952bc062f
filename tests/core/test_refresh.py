"""The app is a file that the tests edit, as its developers would."""

import importlib.util
import itertools
import json
import random
import re
import socketserver
import threading
from contextlib import suppress

import pytest

from sandbox import CassetteError, CassetteMiss, Sandbox, WorldDiverged, verify
from sandbox.worlds import ObjectWorld
from tests.core.bank import Bank, lines

APP = """
import smtplib
import time
import uuid

from sandbox.worlds import ObjectWorld

FEE = 0
world = ObjectWorld(lambda: {"funds": 100, "notes": {"rent": "due"}})

def balance():
    return world.state["funds"]

def find(name):
    return world.state["notes"].get(name)

def pay(amount):
    world.state["funds"] -= amount + FEE
    return "paid"

def note(text):
    name = str(uuid.uuid4())
    world.state["notes"][name] = text
    return name

def email(to):
    with smtplib.SMTP(*MAIL, local_hostname="app") as mail:
        mail.sendmail("app@example.com", [to], "Paid.")
    return "sent"

def checkout(amount):
    email("ann@example.com")
    return pay(amount)

def report(reason):
    return {"funds": balance(), "took": time.perf_counter()}

TOOLS = {tool.__name__: tool for tool in (balance, find, pay, note, email, checkout, report)}
"""


class Mail(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for command in self.rfile:
            if command.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                self.server.sent.append(b"".join(iter(self.rfile.readline, b".\r\n")))
            self.wfile.write(b"221 bye\r\n" if command.upper() == b"QUIT\r\n" else b"250 ok\r\n")


@pytest.fixture(scope="module")
def mail_server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Mail) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


class Project:
    def __init__(self, folder, server):
        self.folder, self.server, self.source = folder, server, APP
        self.cassette = folder / "calls.jsonl"
        self.sent = server.sent = []
        self._versions = itertools.count()
        self.edit()

    def edit(self, *replacements):
        for old, new in replacements:
            assert old in self.source
            self.source = self.source.replace(old, new)
        path = self.folder / f"v{next(self._versions)}" / "app.py"
        path.parent.mkdir()
        path.write_text(self.source)
        spec = importlib.util.spec_from_file_location("app", path)
        self.app = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.app)
        self.app.MAIL = self.server.server_address

    def run(self, mode, *calls, **options):
        cassette = None if mode == "live" else self.cassette
        with Sandbox(cassette, mode=mode, world=self.app.world) as box:
            tools = box.wrap(self.app.TOOLS, **options)
            return [tools[name](*args) for name, *args in calls]

    def grow(self, *paths):
        for path in paths:
            self.run("extend", *path)


@pytest.fixture
def project(tmp_path, mail_server):
    return Project(tmp_path, mail_server)


BALANCE, EMAIL = ("balance",), ("email", "ann@example.com")
PATHS = [
    [BALANCE, ("pay", 30), BALANCE],
    [("find", "rent"), ("pay", 5), ("pay", 5), BALANCE],
    [("note", "hi"), ("pay", 1), BALANCE],
]
NEW_ROW = ('{"rent": "due"}', '{"rent": "due", "gas": "paid"}')
NEW_FEE = ("FEE = 0", "FEE = 1")


def test_an_unrelated_row_in_the_seed_costs_no_path(project, capsys):
    project.grow(*PATHS)
    before = [project.run("replay", *path) for path in PATHS]
    project.edit(NEW_ROW)
    with pytest.raises(CassetteError, match=r"another seed.*refresh"):
        project.run("replay", BALANCE)
    project.run("refresh", *PATHS[0])
    assert [project.run("replay", *path) for path in PATHS] == before
    assert capsys.readouterr().err == f"Refreshed {project.cassette}: 10 unchanged\n"


def test_an_edited_tool_changes_every_path_and_it_says_how(project, capsys):
    project.grow(*PATHS)
    project.edit(NEW_FEE)
    with pytest.raises(CassetteMiss, match=r"(?s)code of FEE changed.*refresh"):
        project.run("replay", *PATHS[0])
    assert project.run("refresh", *PATHS[0]) == [100, "paid", 69]
    assert [project.run("replay", *path)[-1] for path in PATHS] == [69, 88, 98]
    told = capsys.readouterr().err
    assert "changed, line 8: balance() after pay(amount=5)\n    result: recorded 90, now 88" in told
    assert verify(project.cassette, project.app.TOOLS, project.app.world)


@pytest.mark.parametrize("edits", [[], [NEW_ROW], [NEW_FEE], [NEW_ROW, NEW_FEE]])
def test_a_second_refresh_changes_no_byte_whichever_path_the_run_takes(project, edits):
    project.grow(*PATHS, [EMAIL, BALANCE])
    recorded = project.cassette.read_bytes()
    project.edit(*edits)
    project.run("refresh", *PATHS[1])
    refreshed = project.cassette.read_bytes()
    assert (refreshed == recorded) == (not edits)
    for path in [*PATHS, [EMAIL, BALANCE], []]:
        project.run("refresh", *path)
        assert project.cassette.read_bytes() == refreshed


@pytest.mark.parametrize("own", [[("pay", 30), EMAIL, BALANCE], [BALANCE]], ids=["own", "other"])
def test_no_email_is_sent_again_and_what_follows_one_is_refreshed(project, capsys, own):
    path = [("pay", 30), EMAIL, BALANCE]
    project.grow(path)
    project.edit(NEW_FEE, ('"Paid."', '"Paid, thanks."'))
    project.run("refresh", *own)
    assert project.run("replay", *path) == ["paid", "sent", 69]
    assert len(project.sent) == 1
    assert re.search(r"kept, line 3: email.*\n.*though email changed", capsys.readouterr().err)


def test_extend_does_not_ask_an_edited_external_tool_again(project):
    project.grow([EMAIL])
    project.edit(('"Paid."', '"Paid, thanks."'))
    with pytest.raises(CassetteMiss, match=r"(?s)code of email changed.*refresh"):
        project.run("extend", EMAIL)
    assert len(project.sent) == 1


def test_what_follows_an_email_that_also_changed_the_world_stays_until_the_seed_changes(
    project, capsys
):
    path = [("checkout", 30), BALANCE]
    project.grow(path)
    for own in path, [BALANCE]:
        project.run("refresh", *own)
        assert project.run("replay", *path) == ["paid", 70]
    project.edit(NEW_ROW)
    with pytest.raises(CassetteMiss, match=r"(?s)balance\(\) can't be refreshed.*=record"):
        project.run("refresh", *path)
    for partial in project.folder.glob("*.partial"):
        partial.unlink()
    project.run("refresh", BALANCE)
    assert "dropped, line 3: balance() after checkout(amount=30)" in capsys.readouterr().err
    assert len(project.sent) == 1


def test_a_write_that_has_gained_an_email_is_dropped_and_sends_none(project, capsys):
    project.grow(*PATHS[:1])
    project.edit(("def pay(amount):\n", 'def pay(amount):\n    email("ann@example.com")\n'))
    project.run("refresh", BALANCE)
    assert (project.sent, len(lines(project.cassette))) == ([], 1)
    assert "since it sends mail" in capsys.readouterr().err


def test_an_email_that_an_unwatched_recording_does_not_show_is_not_sent_again(project):
    project.grow([("checkout", 30)])
    header, line = map(json.loads, project.cassette.read_text().splitlines())
    del header["code"], line["code"], line["reach"]
    unwatched = [header | {"format": 1}, line | {"effect": "write"}]
    project.cassette.write_text("\n".join(map(json.dumps, unwatched)))
    with pytest.raises(WorldDiverged, match="since it sends mail"):
        project.run("refresh", ("checkout", 30))
    assert len(project.sent) == 1


@pytest.mark.parametrize("own", [True, False])
def test_past_an_outbox_in_memory_only_the_tools_that_cannot_see_it_are_run(project, own):
    outbox = (
        "OUTBOX = []\ndef post(): OUTBOX.append(1)\ndef posted(): return len(OUTBOX) + FEE\nTOOLS ="
    )
    project.edit(("TOOLS =", outbox), ("(balance, find", "(post, posted, balance, find"))
    path = [("post",), ("pay", 30), BALANCE]
    project.run("record", *path, ("posted",), external="post")
    project.edit(NEW_FEE)
    project.run("refresh", *path * own, external="post")
    assert (project.run("replay", *path)[-1], project.app.OUTBOX) == (69, [])
    with pytest.raises(CassetteMiss):
        project.run("replay", *path, ("posted",))


def test_the_lines_of_a_renamed_tool_are_dropped_by_name(project, capsys):
    project.grow(*PATHS)
    project.edit(("pay(", "spend("), ("pay,", "spend,"))
    project.run("refresh", BALANCE)
    told = capsys.readouterr().err
    assert "dropped, line 3: pay(amount=30)\n    there is no tool named pay any more" in told
    assert "dropped, line 4: balance() after pay(amount=30)\n    it follows line 3" in told
    assert verify(project.cassette, project.app.TOOLS, project.app.world)


@pytest.mark.parametrize("own", [[("pay", 30), EMAIL], []], ids=["own", "other"])
def test_calls_are_carried_over_to_a_new_optional_parameter(project, capsys, own):
    path = [("pay", 30), EMAIL, BALANCE]
    project.grow(path)
    project.edit(
        ("def pay(amount)", "def pay(amount, unit='EUR')"),
        ("def email(to)", "def email(to, cc=None)"),
    )
    project.run("refresh", *own)
    assert project.run("replay", *path) == ["paid", "sent", 70]
    assert "carried over with the default for unit" in capsys.readouterr().err
    assert len(project.sent) == 1


def test_the_error_of_a_tool_that_was_fixed_is_not_replayed(project):
    project.edit((".get(name)", "[name]"))
    with pytest.raises(KeyError):
        project.run("extend", ("find", "gas"))
    project.edit(('"notes"][name]\n', '"notes"].get(name, "none")\n'))
    with pytest.raises(CassetteMiss, match="code of find changed"):
        project.run("replay", ("find", "gas"))
    for mode in "extend", "replay", "refresh", "replay":
        assert project.run(mode, ("find", "gas")) == ["none"]
    assert [line["result"] for line in lines(project.cassette)] == ["none"]


def test_what_is_volatile_keeps_its_recorded_value(project):
    options = {"volatile": ["reason", "took"]}
    first = project.run("record", ("report", "It is due."), **options)
    recorded = project.cassette.read_bytes()
    for own in [("report", "They asked.")], []:
        assert project.run("refresh", *own, **options) == first[: len(own)]
        assert project.cassette.read_bytes() == recorded


def test_the_world_is_left_where_the_run_ended(project):
    project.grow(*PATHS)
    project.run("refresh", *PATHS[0])
    assert project.app.world.state == {"funds": 70, "notes": {"rent": "due"}}


def test_a_run_that_fails_or_wraps_nothing_leaves_the_cassette_alone(project):
    project.grow(*PATHS)
    recorded = project.cassette.read_bytes()
    project.edit(NEW_FEE)
    with Sandbox(project.cassette, mode="refresh", world=project.app.world):
        pass
    with pytest.raises(TypeError):
        project.run("refresh", ("pay", 30), ("pay",))
    assert project.cassette.read_bytes() == recorded


def test_it_needs_the_world_that_the_cassette_has(project):
    project.grow(*PATHS)
    with pytest.raises(CassetteError, match="recorded against a world"):
        Sandbox(project.cassette, mode="refresh").__enter__()


def test_another_users_lines_stay_while_they_are_as_good_as_they_were(cassette):
    def run(mode, user, funds):
        world = ObjectWorld(lambda: {"ann": funds, "bob": 5})
        with Sandbox(cassette, mode=mode, world=world) as box:
            return box.wrap({"balance": lambda: world.state[user]})["balance"]()

    run("extend", "ann", 1), run("extend", "bob", 1), run("refresh", "ann", 1)
    assert run("replay", "bob", 1) == 5
    run("refresh", "ann", 2)
    with pytest.raises(CassetteMiss, match='user="ann", which is now "bob"'):
        run("replay", "bob", 2)


def test_each_path_starts_from_the_object_as_the_run_found_it(cassette):
    def run(mode, amounts):
        with Sandbox(cassette, mode=mode) as box:
            bank = box.wrap(original := Bank(), writes=[])
            seen = [bank.pay(amount) and bank.balance() for amount in amounts]
        return seen, original.balance()

    run("extend", [30, 1]), run("extend", [5])
    assert run("refresh", [7]) == ([93], 93)
    assert (run("replay", [30, 1])[0], run("replay", [5])[0]) == ([70, 69], [95])
    assert str(verify(cassette, Bank(), writes=[])) == "8 checked, 0 changed, 0 skipped"


EDITS = [
    NEW_ROW,
    NEW_FEE,
    ('"funds": 100', '"funds": 7'),
    ('return "paid"', 'return f"paid {amount}"'),
    (".get(name)", ".pop(name, None)"),  # a read becomes a write
    ("-= amount + FEE", "-= FEE if amount < 2 else amount"),  # a write becomes a read
    ('"Paid."', '"Paid, thanks."'),
]
MOVES = [BALANCE, ("find", "rent"), ("find", "gas"), ("pay", 1), ("pay", 9), ("note", "hi"), EMAIL]


@pytest.mark.filterwarnings("ignore:Tools were wrapped")
@pytest.mark.parametrize("seed", range(25))
def test_each_answer_in_a_refreshed_cassette_is_what_todays_tools_give(project, seed):
    chance = random.Random(seed)
    paths = []
    for _ in range(5):
        with suppress(CassetteMiss):  # a second email can't be added after a replayed one
            project.grow(path := chance.choices(MOVES, k=chance.randint(1, 5)))
            paths.append(path)
    edits, sent = chance.sample(EDITS, chance.randint(1, 3)), len(project.sent)
    project.edit(*edits)
    project.run("refresh", *chance.choice(paths))
    assert len(project.sent) == sent
    for path in paths:
        try:
            replayed = project.run("replay", *path)
        except CassetteMiss:
            # Only a new write can make a state that no old path had.
            assert EDITS[4] in edits
        else:
            assert replayed == project.run("live", *path)

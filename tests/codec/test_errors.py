"""Libraries' errors replay with what agents read, and any other exception is recorded too."""

import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import pytest

from sandbox import Sandbox, SandboxError, Trace, verify
from tests.http.stub import Raw, Stub

KEY = "q7Wm2Xp9Lk4Vb8Zr3Tn6"


def both(cassette, tool, kind, read):
    """What an agent reads from the error, which must be the same when recording and on replay."""
    seen = []
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box, pytest.raises(kind) as caught:
            box.wrap({"tool": tool}, writes=[])["tool"]()
        seen.append((type(caught.value).__qualname__, str(caught.value), read(caught.value)))
        box.trace.save(saved := cassette.with_name("trace.jsonl"))
        assert isinstance(Trace.load(saved)[0].error, kind)
    assert seen[0] == seen[1]
    assert KEY not in cassette.read_text()
    return seen[1][2]


@pytest.fixture
def busy():
    headers = {"Retry-After": "3", "Set-Cookie": f"sid={KEY}"}
    stub = Stub(lambda _: Raw({"error": {"message": "später"}}, 429, headers))
    yield stub.url
    stub.stop()


@pytest.fixture
def closed():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def read_response(error):
    reply = error.response
    said = reply.json()["error"]["message"]
    return reply.status_code, reply.headers["retry-after"], said, reply.request.method


@pytest.mark.parametrize(
    ("name", "kind"),
    [("requests", "HTTPError"), ("httpx", "HTTPStatusError"), ("httpx2", "HTTPStatusError")],
)
def test_an_http_status(cassette, busy, name, kind):
    library = pytest.importorskip(name)

    def tool():
        library.get(busy, headers={"X-Shop": KEY}).raise_for_status()

    assert both(cassette, tool, getattr(library, kind), read_response) == (
        429,
        "3",
        "später",
        "GET",
    )


@pytest.mark.parametrize(
    ("name", "kind"), [("requests", "ConnectionError"), ("httpx", "ConnectError")]
)
def test_a_refused_connection(cassette, closed, name, kind):
    library = pytest.importorskip(name)
    kind = getattr(library, kind)
    url = both(cassette, lambda: library.get(closed), kind, lambda error: str(error.request.url))
    assert url.startswith(closed)


def test_urllib_keeps_a_body_that_can_be_read_once(cassette, busy, closed):
    def read(error):
        with error:
            return error.code, error.headers["retry-after"], b"message" in error.read()

    kind = urllib.error.HTTPError
    seen = []
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode) as box, pytest.raises(kind) as caught:
            box.wrap({"tool": lambda: urllib.request.urlopen(busy)}, writes=[])["tool"]()
        seen.append(read(caught.value))
    assert seen == [(429, "3", True)] * 2

    def refused():
        urllib.request.urlopen(closed)

    reason = both(cassette, refused, urllib.error.URLError, lambda error: type(error.reason))
    assert reason is ConnectionRefusedError


@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_a_providers_refusal(cassette, busy, name):
    sdk = pytest.importorskip(name)

    def tool():
        with sdk.Client(api_key=KEY, base_url=busy, max_retries=0) as client:
            client.models.list()

    def read(error):
        return error.status_code, "später" in str(error.body), *read_response(error)[1:]

    assert both(cassette, tool, sdk.RateLimitError, read) == (429, True, "3", "später", "GET")


def test_a_failed_and_a_slow_process(cassette):
    def failing():
        code = "import sys; sys.exit('no such order')"
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    def slow():
        subprocess.run([sys.executable, "-c", "import time; time.sleep(60)"], timeout=0.01)

    kind = subprocess.CalledProcessError
    assert both(cassette, failing, kind, lambda e: (e.returncode, e.stderr)) == (
        1,
        "no such order\n",
    )
    assert both(cassette, slow, subprocess.TimeoutExpired, lambda error: error.cmd[1]) == "-c"


class Refused(Exception):
    def __init__(self, *args, **fields):
        super().__init__(*args)
        vars(self).update(fields)


class Wordy(Refused):
    def __str__(self):
        return f"locked: {self.lock.locked()}"


class Tidy(Refused):
    def __del__(self):
        self.lock.locked()


def raising(error):
    def tool():
        raise error

    return tool


@pytest.mark.parametrize("kind", [Refused, Wordy, Tidy])
def test_any_exception_keeps_its_class_its_message_and_what_can_be_stored(cassette, kind):
    error = kind("no", threading.Lock(), code=402, lock=threading.Lock())
    assert both(cassette, raising(error), kind, lambda e: (e.code, e.args[0])) == (402, "no")
    assert verify(cassette, {"tool": raising(error)}, writes=[])


@pytest.mark.parametrize("use", [bool, str, len, list, lambda x: x.locked(), lambda x: x == 1])
def test_using_an_attribute_that_was_lost_stops_the_run_even_if_that_is_swallowed(cassette, use):
    tool = raising(Refused("no", lock=threading.Lock()))
    both(cassette, tool, Refused, lambda error: error.lock is None)

    def agent():
        with Sandbox(cassette) as box:
            with pytest.raises(Refused) as caught:
                box.wrap({"tool": tool}, writes=[])["tool"]()
            with pytest.raises(SandboxError):
                use(caught.value.lock)

    with pytest.raises(SandboxError, match=r"Refused\.lock could not be stored"):
        agent()


def test_an_exception_written_in_c(cassette):
    core = pytest.importorskip("pydantic_core")
    both(cassette, raising(core.SchemaError("odd")), core.SchemaError, lambda error: None)


ORPHAN = """
    create table parent (id int primary key);
    create table child (parent int constraint has_parent references parent);
    insert into child values (7)
"""


def read_violation(error):
    return error.sqlstate, error.diag.constraint_name, error.diag.table_name


def test_psycopg_keeps_its_sqlstate_and_constraint(cassette, database):
    import psycopg

    def tool():
        with psycopg.connect(database) as connection:
            connection.execute(ORPHAN)

    kind = psycopg.errors.ForeignKeyViolation
    assert both(cassette, tool, kind, read_violation) == ("23503", "has_parent", "child")
    assert verify(cassette, {"tool": tool}, writes=[])


def test_psycopg_that_cannot_connect_keeps_no_password(cassette, closed):
    psycopg = pytest.importorskip("psycopg")
    url = closed.replace("http://", f"postgresql://app:{KEY}@")
    kind = psycopg.OperationalError
    assert both(cassette, lambda: psycopg.connect(url), kind, lambda e: e.sqlstate) is None


def test_sqlalchemy_keeps_its_statement_and_the_drivers_error(cassette, database):
    import psycopg

    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(database)
    )

    def tool():
        with engine.connect() as connection:
            connection.execute(sqlalchemy.text(ORPHAN))

    def read(error):
        return error.statement, error.params, *read_violation(error.orig)

    kind = sqlalchemy.exc.IntegrityError
    assert both(cassette, tool, kind, read) == (ORPHAN, {}, "23503", "has_parent", "child")
    engine.dispose()


def test_a_librarys_error_replays_though_only_the_real_tool_imports_it(cassette):
    pytest.importorskip("requests")
    code = f"""
import sandbox
def tool():
    import requests
    raise requests.Timeout("slow")
with sandbox.Sandbox({str(cassette)!r}, mode="extend") as box:
    box.wrap(tool, writes=[])()
"""
    for _ in "recorded", "served":
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert done.stderr.endswith("requests.exceptions.Timeout: slow\n")

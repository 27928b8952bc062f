"""Apps written by hand, for the kinds of surroundings that the generated ones don't have."""

import contextlib
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from textwrap import dedent
from unittest import mock

import freezegun
import pytest

from sandbox import CassetteMiss, Sandbox, SandboxError, WorldDiverged

pytestmark = pytest.mark.filterwarnings("ignore:An earlier run did not finish")

IMPORTS = """\
import array, contextlib, contextvars, dataclasses, datetime, enum, functools, json, operator, os
import time, types, uuid, weakref
from collections import ChainMap, Counter, defaultdict
from pathlib import Path
from unittest import mock
from sandbox.worlds import ObjectWorld, SqliteWorld
HERE, WORLD, UNDO = Path(__file__).parent, None, contextlib.ExitStack()
"""
FILES = {
    "rates.json": '{"eur": 2}',
    "rates.csv": "eur\n2\n",
    "reset_password.html": "Click here",
    "hello.j2": "Hello {{ name }}",
    "ann/note.txt": "Ann's",
    "bob/note.txt": "Bob's",
    "late.py": "import os\nLIMIT = int(os.environ.get('LIMIT', 200))\nCART = []\n",
    "loaded.py": "import pathlib\nTEXT = pathlib.Path(__file__).with_name('hello.j2').read_text()",
    "requests_service.py": "import uuid\ndef new_id():\n    return str(uuid.uuid4())\n",
}


@pytest.fixture
def started(tmp_path):
    """Gives an app's globals, as a new process in a new checkout would have them."""

    @contextlib.contextmanager
    def started(source, before="", after="", under="checkouts"):
        (tmp_path / under).mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=tmp_path / under))
        for name, text in {**FILES, "app.py": IMPORTS + dedent(source)}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(sys, "path", [str(folder), *sys.path]),
            mock.patch.object(sys, "dont_write_bytecode", True),
            contextlib.chdir(folder),
        ):
            try:
                exec(before, {"os": os, "Path": Path})
                exec(after, app := vars(importlib.import_module("app")))
                with app["UNDO"]:
                    yield app
            except ModuleNotFoundError as error:
                pytest.skip(f"needs {error.name}")
            finally:
                for name in "app", "late", "loaded", "requests_service":
                    sys.modules.pop(name, None)

    return started


def run(app, cassette, mode, *calls, **options):
    """Each call is Python, in which the app's public functions are wrapped."""
    tools = {
        name: value
        for name, value in app.items()
        if name in ("read", "write", "other") and callable(value)
    }
    with Sandbox(cassette, mode=mode, world=app["WORLD"]) as box:
        wrapped = box.wrap(tools, **options)
        return [eval(call, app | wrapped) for call in calls or ["read()"]]


SETTINGS = """
    from pydantic_settings import BaseSettings
    class Settings(BaseSettings):
        limit: int = 200
        theme: str = "dark"
    settings = Settings()
    @functools.lru_cache
    def get_settings():
        return Settings()
    def read():
        return %s.limit
"""
JINJA = """
    import jinja2
    PAGES = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE))
    HELLO, INLINE = PAGES.get_template("hello.j2"), jinja2.Template((HERE / "hello.j2").read_text())
    def read():
        return %s.render(name="Ann")
"""
RATE = "def rate():\n    return 2\ndef read():\n    return rate()"
PRICES = "PRICES = dict(bat=1)\nlook = %s\ndef read():\n    return look('bat')"
DEFAULTS = """
    class Base:
        limit = 200
        double = functools.cached_property(lambda self: 2 * self.limit)
    class Settings(Base):
        pass
    settings = Settings()
    def read():
        return %s
"""
FLASK = """
    import flask, flask_login, werkzeug.local
    from flask import current_app, g, request, session
    app = flask.Flask("shop")
    app.config.update(SECRET_KEY="test", LIMIT=200)
    flask_login.LoginManager(app)
    UNDO.enter_context(app.test_request_context(headers={"X-User": "ann"}))
    class User(flask_login.UserMixin):
        def __init__(self, name):
            self.id = name
    g.user = session["user"] = "ann"
    flask_login.login_user(User("ann"))
    def read():
        return %s
"""
STARLETTE = """
    from starlette.requests import Request
    request = Request({"type": "http", "headers": [(b"x-user", os.getenv("WHO", "ann").encode())]})
    request.state.is_admin = True
    def read():
        return %s
"""
DJANGO = """
    from django.conf import LazySettings
    (settings := LazySettings()).configure(LIMIT=int(os.getenv("LIMIT", 200)), REFUNDS=True)
    def read():
        return %s
"""
CLIENT = """
    import httpx
    echo = httpx.MockTransport(lambda asked: httpx.Response(200, text=asked.headers["x-user"]))
    API = UNDO.enter_context(httpx.Client(headers={"X-User": "ann"}, transport=echo))
    def read():
        return API.get("http://shop.test/me").text
"""
FILTERS = """
    import jinja2
    PAGES = jinja2.Environment(loader=jinja2.DictLoader({"price": "{{ shop }} {{ 2 | money }}"}))
    SIGN = "$"
    PAGES.globals["shop"], PAGES.filters["money"] = "Bats", lambda amount: f"{SIGN}{amount}"
    def read():
        return PAGES.get_template("price").render()
"""
MODEL = """
    from typing import Annotated
    from pydantic import BaseModel, Field, ValidationError
    LIMIT = int(os.getenv("LIMIT", 200))
    class Line(BaseModel):
        %s
    class Order(BaseModel):
        lines: "list[Line]"
    def read():
        with contextlib.suppress(ValidationError):
            return Order(lines=[{"amount": 100}]).model_dump()
"""
GRAPH = """
    from langgraph.graph import START, StateGraph
    RATE = 2
    def convert(state):
        return {"total": state["total"] * RATE}
    steps = StateGraph(dict).add_node("convert", convert).add_edge(START, "convert")
    GRAPH = steps.compile()
    def read():
        return GRAPH.invoke({"total": 1})
"""
CONFIG = """
    from pydantic import BaseModel
    class ShopConfig(BaseModel):
        limit: int = int(os.getenv("LIMIT", 200))
        theme: str = os.getenv("THEME", "dark")
    def read():
        return ShopConfig().%s
"""
INDEX = """
    from rank_bm25 import BM25Okapi
    def make_tool(words):
        index = %s
        return lambda: %s.get_scores(["bat"]).tolist()
    read = make_tool([["bat"], ["ball"], ["cap"]])
"""
NEW_INDEX = "read = make_tool([['cap'], ['ball'], ['bat']])"
HELD = "HELD = %s\ndef read():\n    return %s"
CHAIN = "".join(f"def step{n}(of):\n    return step{n + 1}(of)\n" for n in range(300))
NEW_PRICE = "PRICES['bat'] = 2"
NEW_LIMIT, NEW_PAGE = "os.environ['LIMIT'] = '50'", "Path('hello.j2').write_text('Hi {{ name }}')"

# The name that a miss gives, the app, and what another run does before and after it is imported.
CHANGES = [
    ("ShopConfig.limit", CONFIG % "limit", NEW_LIMIT, ""),
    ("ShopConfig.limit", CONFIG % "model_dump()", NEW_LIMIT, ""),
    ("index.doc_freqs", INDEX % ("BM25Okapi(words)", "index"), "", NEW_INDEX),
    ("index", INDEX % ("{'en': [BM25Okapi(words)]}", "index['en'][0]"), "", NEW_INDEX),
    (
        "HELD.width",
        "import textwrap\n" + HELD % ("textwrap.TextWrapper(9)", "HELD.wrap('a bat')"),
        "",
        "HELD.width = 3",
    ),
    ("settings.limit", SETTINGS % "settings", NEW_LIMIT, ""),
    ("get_settings().limit", SETTINGS % "get_settings()", NEW_LIMIT, ""),
    ("get_settings().limit", SETTINGS % "get_settings()", "", "get_settings().limit = 50"),
    ("Settings().limit", SETTINGS % "Settings()", NEW_LIMIT, ""),
    ("os.environ.LIMIT", "def read():\n    return os.getenv('LIMIT')", NEW_LIMIT, ""),
    ("os.environ.LIMIT", "def read():\n    return os.getenv('limit'.upper())", NEW_LIMIT, ""),
    ("os.environ.LIMIT", "def read():\n    import late\n    return late.LIMIT", NEW_LIMIT, ""),
    ("file hello.j2", "def read():\n    import loaded\n    return loaded.TEXT", NEW_PAGE, ""),
    ("file hello.j2", JINJA % "PAGES.get_template('hello.j2')", NEW_PAGE, ""),
    ("HELLO", JINJA % "HELLO", NEW_PAGE, ""),
    ("INLINE", JINJA % "INLINE", NEW_PAGE, ""),
    (
        "file rates.json",
        "def read():\n    return json.loads((HERE / 'rates.json').read_text())",
        "Path('rates.json').write_text('{}')",
        "",
    ),
    (
        "file rates.json",
        "@functools.cache\ndef rate(name):\n    return json.load(open(HERE / 'rates.json'))[name]\n"
        "def read():\n    return rate('eur')",
        """Path('rates.json').write_text('{"eur": 3}')""",
        "",
    ),
    ("file ./ann", "def read():\n    return os.listdir('ann')", "Path('ann/new').touch()", ""),
    ("file ./x", "def read():\n    return os.path.exists('x')", "Path('x').touch()", ""),
    (
        "file ./note.txt",
        "os.chdir('ann')\ndef read():\n    return Path('note.txt').read_text()",
        "",
        "os.chdir('../bob')",
    ),
    (
        "NOTES",
        "NOTES = HERE / 'ann'\ndef read():\n    return (NOTES / 'note.txt').read_text()",
        "",
        "NOTES = HERE / 'bob'",
    ),
    ("rate", RATE, "", "rate = lambda: 3"),
    ("rate", RATE, "", "rate = mock.Mock(return_value=3)"),
    (
        "API",
        "API = mock.Mock(**{'get.return_value.json.return_value': 1})\n"
        "def read():\n    return API.get('/').json()",
        "",
        "API.get.return_value.json.return_value = 2",
    ),
    (
        "PRICES",
        "import pandas\nPRICES = pandas.DataFrame({'price': [1.5]})\n"
        "def read():\n    return float(PRICES.price.sum())",
        "",
        "PRICES.loc[0, 'price'] = 2",
    ),
    (
        "CARTS[user]",
        "CARTS = {}\ndef read(user='ann'):\n    if user not in CARTS:\n        CARTS[user] = []\n"
        "    return CARTS[user]",
        "",
        "CARTS['ann'] = ['bat']",
    ),
    (
        "RATES",
        "TABLE = {'eur': 2}\nRATES = types.MappingProxyType(TABLE)\n"
        "def read():\n    return RATES['eur']",
        "",
        "TABLE['eur'] = 3",
    ),
    (
        "CASE.input.user",
        "from sandbox.suite import Case\nfrom sandbox.scoring import Chain, Checkpoint, checks\n"
        "CASE = Case('a', {'user': 'ann'}, Chain(Checkpoint('told', checks.answer_has('a'))))\n"
        "def read():\n    return CASE.input['user']",
        "",
        "CASE.input['user'] = 'bob'",
    ),
    ("look.args0", PRICES % "functools.partial(operator.getitem, PRICES)", "", NEW_PRICE),
    ("shop", PRICES % "functools.partial('{0}{shop}'.format, shop=PRICES)", "", NEW_PRICE),
    ("look", PRICES % "PRICES.get", "", NEW_PRICE),
    ("look.__self__", PRICES % "ChainMap(PRICES).get", "", NEW_PRICE),
    ("look", PRICES % "lambda key, steps=[PRICES.get]: steps[0](key)", "", NEW_PRICE),
    ("settings.limit", DEFAULTS % "settings.limit", "", "settings.limit = 50"),
    ("Settings.limit", DEFAULTS % "Settings.limit", "", "Settings.limit = 50"),
    ("Settings.limit", DEFAULTS % "Settings().limit", "", "Settings.limit = 50"),
    ("settings.double", DEFAULTS % "settings.double", "", "settings.double = 50"),
    ("Settings.limit", DEFAULTS % "Base.__subclasses__()[0].limit", "", "Settings.limit = 50"),
    (
        "BY_NAME[name]",
        "greeter = lambda user: lambda: user\nBY_NAME = {'me': greeter('ann')}\n"
        "def read(name='me'):\n    return BY_NAME[name]()",
        "",
        "BY_NAME['me'] = greeter('bob')",
    ),
    (
        "RATE",
        "RATE, price = 2, functools.singledispatch(lambda of: 0)\n"
        "price.register(int, lambda of: of * RATE)\ndef read():\n    return price(1)",
        "",
        "RATE = 3",
    ),
    (
        "shop",
        "def find(item, *, shop):\n    return shop[item]\nSHOP = {'bat': 1}\n"
        "read = functools.partial(find, 'bat', shop=SHOP)",
        "",
        "SHOP['bat'] = 2",
    ),
    ("Line.amount.rules", MODEL % "amount: Annotated[int, Field(le=LIMIT)]", NEW_LIMIT, ""),
    ("Line.most", MODEL % "most: int = LIMIT", NEW_LIMIT, ""),
    ("RATE", GRAPH, "", "RATE = 3"),
    (
        "Rule.__subclasses__",
        "class Rule:\n    pass\ndef read():\n    return len(Rule.__subclasses__())",
        "",
        "class NoRefunds(Rule): pass",
    ),
    (
        "file ./rates.csv",
        "import polars\ndef read():\n    return polars.scan_csv('rates.csv').collect().item()",
        "Path('rates.csv').write_text('eur\\n3\\n')",
        "",
    ),
    (
        "file ./reset_password.html",
        "def read():\n    return Path('reset_password.html').read_text()",
        "Path('reset_password.html').write_text('Click there')",
        "",
    ),
    ("HELD.pid", HELD % ("types.SimpleNamespace(pid=17)", "HELD.pid"), "", "HELD.pid = 18"),
    ("g.user", FLASK % "g.user", "", "g.user = 'bob'"),
    ("g.user", FLASK % "g.get('user')", "", "g.user = 'bob'"),
    ("g.user", FLASK % "getattr(flask.g, 'user', None)", "", "del g.user"),
    ("g.role", FLASK % "'role' in g", "", "g.role = 'admin'"),
    ("session.user", FLASK % "session['user']", "", "session['user'] = 'bob'"),
    ("current_app.config", FLASK % "current_app.config['LIMIT']", "", "app.config['LIMIT'] = 5"),
    (
        "request.headers",
        FLASK % "request.headers['X-User']",
        "",
        "request.environ['HTTP_X_USER'] = 'b'",
    ),
    (
        "current_user.id",
        FLASK % "flask_login.current_user.id",
        "",
        "flask_login.login_user(User('b'))",
    ),
    ("request.headers", STARLETTE % "request.headers['x-user']", "os.environ['WHO'] = 'bob'", ""),
    ("request.state", STARLETTE % "request.state.is_admin", "", "request.state.is_admin = False"),
    ("settings.LIMIT", DJANGO % "settings.LIMIT", NEW_LIMIT, ""),
    ("settings.LIMIT", DJANGO % "getattr(settings, 'LIMIT', 0)", NEW_LIMIT, ""),
    ("settings.REFUNDS", DJANGO % "settings.REFUNDS", "", "settings.REFUNDS = False"),
    (
        "HELD.LIMIT",
        "from dynaconf import Dynaconf\n" + HELD % ("Dynaconf()", "HELD.get('LIMIT', 200)"),
        "os.environ['DYNACONF_LIMIT'] = '50'",
        "",
    ),
    (
        "os.environ.LIMIT",
        "from starlette.config import Config\n" + HELD % ("Config()", "HELD('LIMIT', default='1')"),
        NEW_LIMIT,
        "",
    ),
    (
        "os.environ.SHOP_LIMIT",
        "os.environ['SHOP_LIMIT'] = '1'\n"
        "def read():\n    return [v for k, v in os.environ.items() if k.startswith('SHOP_')]",
        "",
        "os.environ['SHOP_LIMIT'] = '2'",
    ),
    ("API.headers", CLIENT, "", "API.headers['X-User'] = 'bob'"),
    ("PAGES", FILTERS, "", "PAGES.loader.mapping['price'] = 'free'"),
    ("PAGES", FILTERS, "", "PAGES.globals['shop'] = 'Balls'"),
    ("SIGN", FILTERS, "", "SIGN = 'EUR '"),
    ("HELD", HELD % ("array.array('i', [1])", "sum(HELD)"), "", "HELD[0] = 2"),
    ("HELD", HELD % ("(ROWS := {'a': 1}).values()", "sum(HELD)"), "", "ROWS['a'] = 2"),
    (
        "HELD.name",
        "class User:\n    name = ''\n(ann := User()).name = 'ann'\n"
        + HELD % ("weakref.proxy(ann)", "HELD.name"),
        "",
        "ann.name = 'bob'",
    ),
    (
        "HELD",
        "from google.protobuf.struct_pb2 import Value\n"
        + HELD % ("Value(number_value=1)", "HELD.number_value"),
        "",
        "HELD.number_value = 2",
    ),
    (
        "HELD",
        "from pydantic import HttpUrl\n" + HELD % ("HttpUrl('http://shop.test/v1')", "HELD.path"),
        "",
        "HELD = HttpUrl('http://shop.test/v2')",
    ),
    ("FREE", "FREE = 1\n" + HELD % ("defaultdict(lambda: FREE)", "HELD['ann']"), "", "FREE = 2"),
    (
        "Plan.FREE.value",
        "class Plan(enum.Enum):\n    FREE = os.getenv('LIMIT', '200')\n"
        "def read():\n    return Plan.FREE.value",
        NEW_LIMIT,
        "",
    ),
    ("file ./hello.j2", "def read():\n    return os.path.getsize('hello.j2')", NEW_PAGE, ""),
    ("HELD", CHAIN + "step300 = len\n" + HELD % ("[1]", "step0(HELD)"), "", "HELD.append(2)"),
    (
        "RATE",
        "RATE = 2\n@functools.cache\ndef rate():\n    return RATE or again()\n"
        "def again():\n    return rate()\ndef read():\n    return rate()",
        "",
        "RATE = 3",
    ),
]


@pytest.mark.parametrize(
    ("name", "source", "before", "after"), CHANGES, ids=[c[0] for c in CHANGES]
)
def test_a_miss_names_the_value_and_the_line_that_lifts_it(
    started, cassette, name, source, before, after
):
    for mode in "record", "replay":
        with started(source) as app:
            recorded = run(app, cassette, mode, writes=[])
    with started(source, before, after) as app:
        with pytest.raises(CassetteMiss, match="refresh") as miss:
            run(app, cassette, "replay", writes=[])
        ignore = json.loads(str(miss.value).partition("pass ignore=")[2].partition(" to wrap")[0])
        assert any(each.startswith(name) for each in ignore)
        assert run(app, cassette, "replay", writes=[], ignore=ignore) == recorded
        assert run(app, cassette, "extend", writes=[]) == [app["read"]()] != recorded


MEMO = "def work(key):\n    return key * 2\nMEMO = %s\ndef read(key='a'):\n%s"

# An app, and what differs in one of its runs.
HARMLESS = {
    "a default that is not read": (CONFIG % "limit", "os.environ['THEME'] = 'light'"),
    "an index that was searched": (INDEX % ("BM25Okapi(words)", "index"), "read()"),
    "a library's parser": (
        "import markdown_it\n" + HELD % ("markdown_it.MarkdownIt()", "HELD.render('# Bats')"),
        "HELD.render('* a ball')",
    ),
    "a schema that was used": (
        "import sqlalchemy as sa\nsa.Table('t', meta := sa.MetaData(), sa.Column('a', sa.Text))\n"
        + HELD % ("meta", "HELD.create_all(sa.create_engine('sqlite://'))"),
        "read()",
    ),
    "a library's object with an address": (
        "from urllib.robotparser import RobotFileParser\n"
        + HELD % ("RobotFileParser('http://a.test/robots.txt')", "HELD.mtime()"),
        "HELD.set_url('http://b.test/shop/robots.txt')",
    ),
    "a setting that is not read": (SETTINGS % "get_settings()", "os.environ['THEME'] = 'light'"),
    "a getter that has run": (SETTINGS % "get_settings()", "get_settings()"),
    "a template that was compiled": (JINJA % "PAGES.get_template('hello.j2')", "read()"),
    "a module that is loaded": ("def read():\n    import late\n    return late.LIMIT", "read()"),
    "a memo of rows": (
        MEMO
        % ("{}", "    if key not in MEMO:\n        MEMO[key] = work(key)\n    return MEMO[key]"),
        "read(), read('b')",
    ),
    "a memo that is tried": (
        MEMO
        % (
            "{}",
            "    try:\n        return MEMO[key]\n    except KeyError:\n"
            "        found = MEMO[key] = work(key)\n        return found",
        ),
        "read(), read('b')",
    ),
    "a memo that is got": (
        MEMO
        % (
            "{}",
            "    found = MEMO.get(key.lower())\n    if found is None:\n"
            "        found = MEMO[key.lower()] = work(key)\n    return found",
        ),
        "read(), read('b')",
    ),
    "a memo that expires": (
        MEMO
        % (
            "{}",
            "    if (hit := MEMO.get(key)) and time.time() - hit[0] < 60:\n        return hit[1]\n"
            "    found = work(key)\n    MEMO[key] = time.time(), found\n    return found",
        ),
        "read()",
    ),
    "a dummy in a header": (
        "HEADERS = {'Authorization': 'Bearer 8f7d6s5a4f3d2s1a'}\nread = lambda: len(HEADERS)",
        "HEADERS['Authorization'] = 'Bearer dummy'",
    ),
    "a table that is loaded once": (
        "MEMO = {}\ndef read():\n    if not MEMO:\n"
        "        MEMO.update(json.load(open(HERE / 'rates.json')))\n    return MEMO['eur']",
        "read()",
    ),
    "a None that is filled": (
        MEMO
        % (
            "None",
            "    global MEMO\n    if MEMO is None:\n        MEMO = work('a')\n    return MEMO",
        ),
        "read()",
    ),
    "an lru_cache": (
        "@functools.lru_cache\ndef read(key='a'):\n    return key",
        "read(), read('b')",
    ),
    "a client that is made on first use and counts its calls": (
        """
        class Client:
            calls = 0
            def get(self):
                self.calls += 1
                return "sunny"
        @functools.cache
        def client():
            return Client()
        def read():
            return client().get()
        """,
        "read()",
    ),
    "counts by name": (
        "COUNTS, SEEN = Counter(), defaultdict(list)\n"
        "def read(key='a'):\n    COUNTS[key] += 1\n    SEEN[key].append(1)\n    return key",
        "read(), read('b')",
    ),
    "a log in an expression": ("LOG = []\nread = lambda: LOG.append(1) or 'yes'", "read()"),
    "a spy": (RATE, "rate = mock.Mock(wraps=rate)"),
    "a row that is not asked for": (
        "ROWS = dict(a=1, b=2)\ndef read(key='a'):\n    return ROWS[key]",
        "ROWS['b'] = 3",
    ),
    "a creation time": (
        """
        @dataclasses.dataclass
        class Shop:
            name: str = "bats"
            made: object = dataclasses.field(default_factory=datetime.datetime.now)
            def read(self):
                return dataclasses.asdict(self)["name"]
        read = Shop().read
        """,
        "",
    ),
    "a key and an address in variables": (
        "def read():\n    return bool([os.getenv('SHOP_API_KEY'), os.getenv('SHOP_URL')])",
        "os.environ.update(SHOP_API_KEY='dummy')",
    ),
    "what else a request holds": (FLASK % "g.user", "g.other = session['other'] = 1"),
    "a request's logger": (FLASK % "current_app.logger.debug('asked')", "app.config['LIMIT'] = 5"),
    "a connection that a request keeps": (
        FLASK % "db().execute('SELECT 1').fetchone()"
        + """
    import sqlite3
    def db():
        if "db" not in g:
            g.db = sqlite3.connect(":memory:")
            UNDO.callback(g.db.close)
        return g.db
    """,
        "read()",
    ),
    "a header that is not read": (
        STARLETTE % "request.headers.get('x-user')",
        "request.headers._list.append((b'authorization', b'Bearer 8f7d6s5a4f3d2s1a'))",
    ),
    "what a request makes anew each time": (
        (STARLETTE % "len(request.client)").replace('"http",', '"http", "client": ("::1", 80),'),
        "read()",
    ),
    "another of Django's settings": (DJANGO % "settings.LIMIT", "settings.REFUNDS = False"),
    "a client's key and trace": (
        CLIENT,
        "API.headers.update({'X-Api-Key': 'dummy', 'X-Request-Id': '1', 'User-Agent': 'tests'})",
    ),
    "a variable that is only copied": (
        "def read():\n    return bool(os.environ.copy())",
        "os.environ['OTHER'] = '1'",
    ),
    "a graph that has run": (GRAPH, "read()"),
    "a graph with tools": (
        GRAPH.replace(
            "GRAPH = steps",
            "from langgraph.prebuilt import ToolNode\n    GRAPH = steps.add_node(ToolNode([]))",
        ),
        "read()",
    ),
    "a request's id": (
        FLASK % "current_app.logger.debug(request.headers['X-Request-Id'])"
        + "    request.environ['HTTP_X_REQUEST_ID'] = str(uuid.uuid4())",
        "",
    ),
    "a mapped class": (
        """
        from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
        class Base(DeclarativeBase):
            pass
        class Order(Base):
            __tablename__ = "orders"
            id: Mapped[int] = mapped_column(primary_key=True)
        def read():
            return Order(id=1).id, str(Order.id > 1)
        """,
        "read()",
    ),
}


@pytest.mark.parametrize(("source", "differs"), HARMLESS.values(), ids=HARMLESS)
@pytest.mark.parametrize("when", ["record", "replay"])
def test_what_is_harmless_may_differ(started, cassette, source, differs, when):
    for mode in "record", "replay":
        with started(source, after=differs * (mode == when)) as app:
            assert run(app, cassette, mode, "read()", "read()") == [app["read"]()] * 2
    assert '"changed"' not in cassette.read_text()


@pytest.mark.parametrize(
    "stand_in", ["None", "mock.MagicMock()", "mock.Mock(side_effect=AssertionError)", "fails"]
)
def test_a_replay_needs_no_backend(started, cassette, stand_in):
    source = """
        def fails(*args):
            raise AssertionError
        class Db:
            rows = {"a": 1}
            def __call__(self, key):
                return self.rows[key]
        def make_tools(db):
            return lambda: db("a")
    """
    for mode, db in ("record", "Db()"), ("replay", stand_in):
        with started(source, after=f"read = make_tools({db})") as app:
            assert run(app, cassette, mode) == [1]


def test_a_replay_needs_no_index(started, cassette):
    source = INDEX % ("words and BM25Okapi(words)", "index")
    with started(source) as app:
        recorded = run(app, cassette, "record")
    with started(source, after="read = make_tool(None)") as app:
        assert run(app, cassette, "replay") == recorded


IN_OBJECTS = "WORLD = ObjectWorld(dict)\n"

# Each app's `write()` changes what its `read()` gives.
WRITES = {
    "a cart in a module": IN_OBJECTS
    + "CART = []\ndef write():\n    CART.append(1)\ndef read():\n    return len(CART)",
    "a cart in a module that is loaded late": IN_OBJECTS
    + "def write():\n    from late import CART\n    CART.append(1)\n"
    "def read():\n    import late\n    return len(late.CART)",
    "a cart that is made on first use": IN_OBJECTS
    + "@functools.cache\ndef cart():\n    return [] if time.time() else None\n"
    "def write():\n    cart().append(1)\ndef read():\n    return len(cart())",
    "the working folder": IN_OBJECTS
    + "def write():\n    os.chdir('ann')\ndef read():\n    return 'note.txt' in os.listdir()",
    "a variable": IN_OBJECTS
    + "def write():\n    os.environ['WHO'] = 'ann'\ndef read():\n    return os.getenv('WHO')",
    "a module inside a world": """
        import late
        WORLD = ObjectWorld(lambda: {"app": late})
        def write():
            WORLD.state["app"].LIMIT = 5
        def read():
            return WORLD.state["app"].LIMIT
    """,
    "what a factory installs": """
        def build():
            global DB
            DB = {"rows": []}
            return DB
        (WORLD := ObjectWorld(build)).state
        def write():
            DB["rows"].append(1)
        def read():
            return len(DB["rows"])
    """,
    "a request's user": dedent(FLASK % "g.user") + IN_OBJECTS + "def write():\n    g.user = 'bob'",
    "a login": dedent(FLASK % "flask_login.current_user.id")
    + IN_OBJECTS
    + "def write():\n    flask_login.login_user(User('bob'))",
    "a cart in a request": dedent(FLASK % "len(g.get('cart', []))")
    + IN_OBJECTS
    + "def write():\n    g.setdefault('cart', []).append(1)",
    "a client's header": dedent(CLIENT)
    + IN_OBJECTS
    + "def write():\n    API.headers['X-User'] = 'bob'",
    "a library's store": IN_OBJECTS
    + "from langgraph.store.memory import InMemoryStore\nNOTES = InMemoryStore()\n"
    "def write():\n    NOTES.put(('ann',), 'likes', {'bats': True})\n"
    "def read():\n    return len(NOTES.search(('ann',)))",
    "a library's data": IN_OBJECTS
    + "import difflib\nMATCHER = difflib.SequenceMatcher(None, 'bat', 'cap')\n"
    "def write():\n    MATCHER.set_seq1('cap')\ndef read():\n    return MATCHER.a",
    "a request's state": dedent(STARLETTE % "request.state.is_admin")
    + IN_OBJECTS
    + "def write():\n    request.state.is_admin = False",
    "a session's setting": """
        (HERE / "seed.sql").write_text("CREATE TABLE t (name); INSERT INTO t VALUES ('A');")
        WORLD = SqliteWorld(HERE / "seed.sql")
        def write():
            WORLD.connection.execute("PRAGMA case_sensitive_like = ON")
        def read():
            return WORLD.connection.execute("SELECT count(*) FROM t WHERE name LIKE 'a'").fetchone()
    """,
}


@pytest.mark.parametrize("source", WRITES.values(), ids=WRITES)
def test_a_change_that_a_tool_reads_is_a_write(started, cassette, source):
    def answers(mode, *calls):
        with started(source) as app:
            return run(app, cassette, mode, *calls)

    with started(source) as app:
        before, _, after = app["read"](), app["write"](), app["read"]()
    assert answers("record", "write()", "read()") == [None, after] != [None, before]
    with pytest.raises(CassetteMiss, match="only after `write"):
        answers("replay", "read()")
    assert answers("extend", "read()") == answers("replay", "read()") == [before]
    assert answers("extend", "write()", "read(), read()")[1] == (after, after)


@pytest.mark.parametrize(
    "write", ["TAGS.add('a')", "FLAGS[key] = True", "FLAGS['a'] = True", "Box.on = True"]
)
def test_a_write_that_changed_nothing_is_not_served_where_it_would(started, cassette, write):
    source = f"""
        TAGS, FLAGS = {{"a"}}, {{"a": True}}
        class Box:
            on = True
        def write(key="a"):
            {write}
        def read():
            return sorted(TAGS), dict(FLAGS), Box.on
    """
    with started(source) as app:
        run(app, cassette, "record", "write()", writes=[])
    with started(source, after="TAGS.clear(); FLAGS.clear(); Box.on = False") as app:
        _, given = run(app, cassette, "extend", "write()", "read()", writes=[])
    assert given != ([], {}, False)


def test_a_table_of_what_was_sent_is_no_memo(started, cassette):
    source = """
        SENT = {}
        def read(key="a"):
            if key in SENT:
                return "already sent"
            SENT[key] = key.upper()
            return "sent"
    """
    with started(source) as app:
        assert run(app, cassette, "record", "read()", "read()") == ["sent", "already sent"]
    with started(source, after="read()") as app, pytest.raises(CassetteMiss, match="SENT"):
        run(app, cassette, "replay")


def test_a_write_that_ends_alike_on_other_data_leads_to_no_second_payment(started, cassette):
    source = """
        WORLD, DEBUG, PAID = ObjectWorld(dict), False, []
        def write():
            WORLD.state["order"] = DEBUG is not None
        def other():
            PAID.append(30)
    """
    for mode, after, paid in ("record", "", [30]), ("extend", "DEBUG = True", []):
        with started(source, after=after) as app:
            run(app, cassette, mode, "write()", "other()", external=["other"])
            assert app["PAID"] == paid


def test_a_row_that_a_call_added_under_a_new_kind_of_key_replays(started, cassette):
    source = """
        ROWS = {"kind": "sale"}
        def write(key):
            ROWS[key] = "open"
        def read(key):
            return ROWS[key]
    """
    for mode in "record", "replay":
        with started(source) as app:
            assert run(app, cassette, mode, "write(7)", "read(7)") == [None, "open"]


def test_a_user_whom_an_earlier_sandbox_logged_in_is_no_other_users_recording(started, tmp_path):
    source = """
        USER = None
        def write(name):
            global USER
            USER = name
        def read():
            return USER
    """
    with started(source) as app:
        run(app, tmp_path / "login.jsonl", "record", "write('ann')")
        run(app, tmp_path / "read.jsonl", "record")
    for after in "", "write('bob')":
        with started(source, after=after) as app, pytest.raises(CassetteMiss, match="USER"):
            run(app, tmp_path / "read.jsonl", "replay")


@pytest.mark.parametrize(
    "cached",
    [
        "@functools.lru_cache\ndef count():\n    return len(WORLD.state)",
        "@functools.lru_cache\ndef count(table=0):\n    return len(WORLD.state)",
        "N = None\ndef count():\n    global N\n    if N is None:\n        N = len(WORLD.state)\n"
        "    return N",
    ],
)
def test_a_reset_clears_what_a_run_memoized(started, tmp_path, cached):
    source = (
        f"{IN_OBJECTS}{cached}\nread = lambda: count()\nwrite = lambda: WORLD.state.update(a=1)"
    )
    with started(source) as app:
        assert run(app, tmp_path / "1.jsonl", "record", "write()", "read()") == [None, 1]
        assert run(app, tmp_path / "2.jsonl", "record") == [0]


def test_a_prompt_reads_the_seed_on_replay_after_another_run(started, cassette):
    with started(IN_OBJECTS + "write = lambda: WORLD.state.update(a=1)") as app:
        for mode in "record", "replay":
            assert run(app, cassette, mode, "len(WORLD.state)", "write()") == [0, None]


def test_a_context_variable_is_given_to_a_catch_up_and_a_refresh(started, cassette):
    source = """
        WORLD, USER = ObjectWorld(dict), contextvars.ContextVar("user")
        def write(n):
            WORLD.state[USER.get()] = n
        def read():
            return WORLD.state.copy()
        def by(user, tool, *args):
            token = USER.set(user)
            tool(*args)
            USER.reset(token)
    """
    for mode, n in ("record", 1), ("extend", 2), ("refresh", 1), ("replay", 2):
        with started(source) as app:
            if mode == "extend":
                run(app, cassette, "replay", "by('ann', write, 1)")
            assert run(app, cassette, mode, f"by('ann', write, {n})", "read()")[1] == {"ann": n}
    with started(source) as app:
        calls = "by('ann', write, 1)", "by('bob', write, 3)", "read()"
        assert run(app, cassette, "extend", *calls)[2] == {"ann": 1, "bob": 3}


def test_an_installed_apps_edit_is_noticed(started, cassette):
    for mode, limit in ("record", 200), ("replay", 200), ("replay", 50):
        stops = pytest.raises(CassetteMiss) if limit == 50 else contextlib.nullcontext()
        with started(f"def read():\n    return {limit}", under="site-packages") as app, stops:
            assert run(app, cassette, mode) == [200]


def test_a_file_that_is_edited_after_its_import_is_not_taken_for_what_ran(started, cassette):
    source = "LIMIT = 200\ndef read():\n    return LIMIT + 1"
    for old, new in ("200", "50"), ("+ 1", "+ 2"):
        with started(source) as app:
            (file := Path(app["__file__"])).write_text(file.read_text().replace(old, new))
            assert run(app, cassette, "record") == [201]
        with started(source.replace(old, new)) as app, pytest.raises(CassetteMiss):
            run(app, cassette, "replay")


def test_another_date_under_freezegun_misses(started, cassette):
    def on(day, mode):
        source = "read = lambda: str(datetime.date.today())"
        with started(source) as app, freezegun.freeze_time(day):
            return run(app, cassette, mode)

    assert on("2020-01-01", "record") == on("2020-01-01", "replay") == ["2020-01-01"]
    with pytest.raises(CassetteMiss, match="the clock"):
        on("2020-01-02", "replay")


def test_the_projects_own_requests_module_draws_ids_that_repeat(started, cassette):
    source = IN_OBJECTS + "import requests_service as ids\nread = lambda: list(WORLD.state)\n"
    source += "def write():\n    WORLD.state[ids.new_id()] = 1"
    for mode, calls in ("record", ["write()"]), ("extend", ["write()", "len(read())"]):
        with started(source) as app:
            answers = run(app, cassette, mode, *calls)
    assert answers == [None, 1]


def test_an_ignored_argument_that_a_write_keeps_is_told_to_be_volatile(started, cassette):
    with started(
        IN_OBJECTS + "write = lambda why: WORLD.state.update(a=why)\nread = lambda: 1"
    ) as app:
        run(app, cassette, "record", "write('late')", ignore=["why"])
        with pytest.raises(WorldDiverged, match="why, name that in volatile="):
            run(app, cassette, "extend", "write('too late')", "read()", ignore=["why"])


def test_a_miss_advises_passthrough_for_a_thought_and_not_volatile_for_a_query(started, cassette):
    with started("ROWS = []\nother = lambda thought: ''\nread = lambda query: ROWS") as app:
        run(app, cassette, "record", "other('I will look')", "read('red bats')", writes=[])
        with pytest.raises(CassetteMiss, match="passthrough="):
            run(app, cassette, "replay", "other('I shall look')", writes=[])
        with pytest.raises(SandboxError) as miss:
            run(app, cassette, "replay", "read('blue bats')", writes=[])
    assert "volatile=" not in str(miss.value)
    assert "passthrough=" not in str(miss.value)


def test_only_the_methods_of_a_worlds_object_that_a_tool_uses_count(started, cassette):
    source = """
        FEE = 1
        class Bank:
            funds = 100
            def read(self):
                self.asked = True
                return self.net() if isinstance(self, Bank) else 0
            def net(self):
                return self.funds - FEE
            def unused(self):
                return "unused"
        WORLD = ObjectWorld(Bank)
        read = WORLD.state.read
    """
    for mode, text in ("record", source), ("replay", source.replace('"unused"', "0")):
        with started(text) as app:
            assert run(app, cassette, mode) == [99]
    with started(source, after="FEE = 2") as app, pytest.raises(CassetteMiss, match="FEE"):
        run(app, cassette, "replay")


def test_a_number_too_long_to_print_is_matched(cassette):
    def run(mode, number):
        with Sandbox(cassette, mode=mode) as box:
            return box.wrap({"last": lambda: sum([number]) % 10})["last"]()

    assert run("record", 10**5000 + 1) == run("replay", 10**5000 + 1) == 1
    with pytest.raises(CassetteMiss, match="number"):
        run("replay", 10**5000 + 2)

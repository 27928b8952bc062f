"""Writes small apps that differ in where a value is held, its shape and how a tool reaches it.

Each app is a package `shop`, whose `tools()` gives `read()`, which answers from the value,
`put(n)`, which replaces it, `edit(n)`, which changes it in place, `order(n)`, which
copies it into the world, and `pay(n)`, which has an effect outside. Each app also has something
harmless that differs from one process to the next.
"""

import contextlib
import importlib
import os
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent
from typing import NamedTuple
from unittest import mock


class Holder(NamedTuple):
    get: str
    put: str  # with `new` as the value
    defined: str = ""
    frame: str = "functions"
    json_only: bool = False


def attribute(name, defined="", frame="functions"):
    return Holder(name, f"{name} = new", defined, frame)


HOLDERS = {
    "global": Holder("VALUE", "global VALUE\nVALUE = new", "VALUE = make(0)"),
    "another module": attribute("config.VALUE"),
    "namespace": attribute("SETTINGS.value", "SETTINGS = types.SimpleNamespace(value=None)"),
    "settings object": attribute(
        "settings.value", "class Settings(BaseModel):\n    value: object = 0\nsettings = Settings()"
    ),
    "slots": attribute("BOX.value", "class Box:\n    __slots__ = ('value',)\nBOX = Box()"),
    "class attribute": attribute("Policy.value", "class Policy:\n    value = None"),
    "inherited": Holder(
        "POLICY.value",
        "Base.value = new",
        "class Base:\n    value = None\nclass Policy(Base):\n    pass\nPOLICY = Policy()",
    ),
    "function attribute": attribute("memory.value", "def memory():\n    pass"),
    "registry": attribute("REGISTRY['shop']['value']", "REGISTRY = {'shop': {}}"),
    "stack": Holder("STACK[-1]", "STACK.append(new)", "STACK = []"),
    "property": Holder(
        "STORE.value",
        "STORE._value = new",
        "class Store:\n    value = property(lambda self: self._value)\nSTORE = Store()",
    ),
    "proxy": Holder(
        "PROXY.value",
        "PROXY.held['value'] = new",
        "class Proxy:\n    held = {}\n    def __getattr__(self, name):\n"
        "        try:\n            return self.held[name]\n"
        "        except KeyError:\n            raise AttributeError(name) from None\n"
        "PROXY = Proxy()",
    ),
    "context variable": Holder("VAR.get()", "VAR.set(new)", "VAR = contextvars.ContextVar('var')"),
    "dict in a context variable": Holder(
        "VAR.get()['value']", "VAR.set({'value': new})", "VAR = contextvars.ContextVar('var')"
    ),
    "thread-local": attribute("LOCAL.value", "LOCAL = threading.local()"),
    "cached getter": attribute(
        "get_settings().value",
        "@functools.lru_cache\ndef get_settings():\n    return types.SimpleNamespace()",
    ),
    "singleton": attribute(
        "State.current().value",
        "class State:\n    _one = None\n    @classmethod\n    def current(cls):\n"
        "        if cls._one is None:\n            cls._one = cls()\n        return cls._one",
    ),
    "class method": Holder(
        "Vault.get()",
        "Vault.put(new)",
        "class Vault:\n    _held = {}\n    get = classmethod(lambda cls: cls._held['value'])\n"
        "    @classmethod\n    def put(cls, new):\n        cls._held['value'] = new",
    ),
    "descriptor": attribute(
        "FORM.value",
        "class Field:\n    def __get__(self, form, kind):\n        return self.held\n"
        "    def __set__(self, form, new):\n        self.held = new\n"
        "class Form:\n    value = Field()\nFORM = Form()",
    ),
    "default argument": attribute("box()['value']", "def box(held={}):\n    return held"),
    "chain map": attribute("LAYERS['value']", "LAYERS = collections.ChainMap({}, {'value': 0})"),
    "dict subclass": attribute("BAG['value']", "class Bag(dict):\n    pass\nBAG = Bag()"),
    "row made on first use": attribute(
        "row('ann')['value']",
        "ROWS = {}\ndef row(user):\n    if user not in ROWS:\n        ROWS[user] = {}\n"
        "    return ROWS[user]",
    ),
    "globals()": attribute("globals()['VALUE']"),
    "module by name": attribute("importlib.import_module('shop.config').VALUE"),
    "sys.modules": attribute("sys.modules['shop.config'].VALUE"),
    "by setattr": Holder("config.VALUE", "setattr(config, 'VALUE', new)"),
    "weak reference": attribute(
        "REF().value", "class Kept:\n    pass\nKEPT = Kept()\nREF = weakref.ref(KEPT)"
    ),
    "context manager": Holder(
        "session().__enter__()[0]",
        "with session() as held:\n    held[0] = new",
        "SLOT = [None]\n@contextlib.contextmanager\ndef session():\n    yield SLOT",
    ),
    "self": attribute("self.value", frame="methods"),
    "deep in self": attribute("self.parts[0].value", frame="methods"),
    "closure": Holder("value", "nonlocal value\nvalue = new", frame="closures"),
    "partial": attribute("deps.value", frame="partials"),
    "variable": Holder(
        "json.loads(os.environ['SHOP_VALUE'])",
        "os.environ['SHOP_VALUE'] = json.dumps(new)",
        json_only=True,
    ),
    "file": Holder(
        "json.loads(DATA.read_text())",
        "DATA.write_text(json.dumps(new))",
        "DATA = Path(__file__).with_name('data.json')",
        json_only=True,
    ),
}


class Shape(NamedTuple):
    make: str  # from `n`
    pick: str = "$"  # gives the answer from the value, `$`
    edit: str = ""  # changes it in place
    is_json: bool = False


SHAPES = {
    "number": Shape("n * 100", is_json=True),
    "text": Shape("f'user{n}'", "$.upper()", is_json=True),
    "long text": Shape("'rule ' * 100 + str(n)", "$[-3:]", is_json=True),
    "decimal": Shape("Decimal(n) / 4", "str($)"),
    "date": Shape("datetime.date(2020, 1, n + 1)", "$.day"),
    "enum": Shape("Tier(n)", "$.name"),
    "relative path": Shape("Path('tenants', f't{n}')", "$.name"),
    "tuple": Shape("('a', (n,))", "$[1][0]"),
    "list": Shape("['guest', n]", "$[-1]", "$.append(n)", is_json=True),
    "set": Shape("{'a', 'b', f'c{n}'}", "sorted($)", "$.add(f'd{n}')"),
    "deque": Shape("collections.deque([n])", "sum($)", "$.appendleft(n)"),
    "dict": Shape("{'limit': n}", "$['limit']", "$['limit'] = n", is_json=True),
    "table": Shape("{'a': 1, 'b': n}", "sum($.values())", "$.update(c=n)", is_json=True),
    "ordered table": Shape(
        "dict.fromkeys('abcde'[n:] + 'abcde'[:n], 0)", "next(iter($))", "$['z'] = $.pop([*$][0])"
    ),
    "rows": Shape(
        "[{'id': 1, 'tags': [n]}]",
        "[row['tags'][0] for row in $]",
        "$[0]['tags'][0] = n",
        is_json=True,
    ),
    "dataclass": Shape("Plan(career_path=f'c{n}')", "$.career_path", "$.career_path = f'c{n}'"),
    "model": Shape("User(roles=[f'r{n}'])", "$.model_dump()", "$.roles.append(f'r{n}')"),
    "object": Shape("Cart(n)", "$.total()", "$.add(n)"),
    "function": Shape("(lambda by: lambda: 2 * by)(n)", "$()"),
    "pattern": Shape("re.compile('a' * (n + 1))", "$.sub('-', 'aaaaa')"),
    "generator of numbers": Shape("random.Random(n)", "copy.copy($).random()", "$.random()"),
    "bytes": Shape("bytearray([n])", "$.hex()", "$.append(n)"),
}

# The body of `read`. `HELD` gives the value, and `PICK[...]` the answer from it.
REACHES = {
    "directly": "return PICK[HELD]",
    "by an alias": "found = HELD\nother = found\nreturn PICK[other]",
    "by unpacking": "_, found = 0, HELD\nreturn PICK[found]",
    "by a walrus": "if (found := HELD) is not ...:\n    return PICK[found]",
    "by a condition": "found = None if len('') else HELD\nreturn PICK[found]",
    "in a loop": "for found in [HELD]:\n    answer = PICK[found]\nreturn answer",
    "in a comprehension": "return [PICK[found] for found in (HELD,)]",
    "by a match": "match {'held': HELD}:\n    case {'held': found}:\n        return PICK[found]",
    "in a helper": "return pick(HELD)",
    "by keyword": "return pick(**{'found': HELD})",
    "in a list of functions": "return [step(HELD) for step in STEPS]",
    "in a late import": "from shop.late import late_pick\nreturn late_pick(HELD)",
    "in a returned object": "return view_of(HELD).answer()",
    "by getattr": "return getattr(view_of(HELD), 'ans' + 'wer')()",
    "in a nested function": "def inner():\n    return HELD\nreturn PICK[inner()]",
    "in a generator": "def each():\n    yield HELD\nreturn [PICK[found] for found in each()]",
    "by a default": "return (lambda found=HELD: PICK[found])()",
    "through a library": "found = copy.copy([HELD]).pop()\nreturn PICK[found]",
    "through map": "return list(map(pick, [HELD]))",
    "in a context manager": "with contextlib.nullcontext(HELD) as found:\n    return PICK[found]",
    "by star arguments": "return pick(*[HELD])",
    "through a partial": "return functools.partial(pick, HELD)()",
    "in a finally block": "try:\n    found = HELD\nfinally:\n    it = PICK[found]\nreturn it",
    "in a local class": "class Own:\n    kept = [HELD]\nfound = Own.kept[0]\nreturn PICK[found]",
    "by dispatch on its type": "return by_type(HELD)",
    "on a thread": (
        "with ThreadPoolExecutor(1) as pool:\n    return pool.submit(pick, HELD).result()"
    ),
}

# What the module defines, what `read` also does, and what differs in the process numbered `n`.
HARMLESS = {
    "nothing": ("", "pass", "pass"),
    "a call log": ("CALLS = []", "CALLS.append('read')", "CALLS.extend(['earlier'] * n)"),
    "a counter": ("COUNTS = {'read': 0}", "COUNTS['read'] += 1", "COUNTS['read'] += n"),
    "a memo": (
        "MEMO = {}",
        "if 'tax' not in MEMO:\n    MEMO['tax'] = sum([15, 5])\nassert MEMO['tax'] == 20",
        "pass",
    ),
    "an unread setting": (
        "OPTIONS = types.SimpleNamespace(unit='kg', theme=0)",
        "assert OPTIONS.unit == 'kg'",
        "OPTIONS.theme = n",
    ),
    "an address and a key": (
        "API = {'retries': 2}",
        "urlencode(API)",
        "API.update(url=f'http://127.0.0.1:{8000 + n}/v1', port=8000 + n, api_key=f'dummy-{n}')",
    ),
    "a temporary folder": (
        "SCRATCH = Path(tempfile.gettempdir(), uuid.uuid4().hex)",
        "str(SCRATCH / 'draft')",
        "pass",
    ),
    "a start time": (
        "STARTED = {'at': datetime.datetime.now(), 'clock': time.time()}",
        "LOG.debug('up since %s', STARTED)",
        "pass",
    ),
    "a logger and a lock": (
        "LOCK = threading.Lock()",
        "with LOCK:\n    LOG.debug('read')",
        "LOG.setLevel(30 + n % 20)",
    ),
    "a thread_id": (
        "RUN = {'thread_id': str(uuid.uuid4())}",
        "LOG.debug('in %s', RUN['thread_id'])",
        "pass",
    ),
}

KINDS = """\
import collections, copy, dataclasses, datetime, enum, functools, random, re
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

Tier = enum.Enum("Tier", "NONE FREE PAID GOLD STAFF", start=0)

@dataclasses.dataclass
class Plan:
    career_path: str

class User(BaseModel):
    roles: list[str]

class Cart:
    def __init__(self, price):
        self._prices = [price]

    def add(self, price):
        self._prices.append(price)

    def total(self):
        return sum(self._prices)

def make(n):
    return {make}

def pick(found):
    return {pick}

class View:
    def __init__(self, found):
        self.found = found

    def answer(self):
        return pick(self.found)

def view_of(found):
    return View(found)

STEPS = [pick]

@functools.singledispatch
def by_type(found):
    return pick(found)
"""

TOOLS = """\
import contextlib, contextvars, copy, datetime, functools, json, logging, os, tempfile, threading
import collections, importlib, sys, time, types, uuid, weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

from pydantic import BaseModel

from sandbox.worlds import ObjectWorld
from shop import config
from shop.kinds import STEPS, by_type, make, pick, view_of

LOG = logging.getLogger("shop")
WORLD = ObjectWorld(lambda: {{"orders": []}})
{defined}

def start(n):
{start}

{tools}
"""

FUNCTIONS = """\
def read({first}):
{read}

def put({first}n):
    new = make(n)
{put}

def edit({first}n):
{edit}

def order({first}n):
    WORLD.state["orders"].append(pick({get}))
    return len(WORLD.state["orders"])

def pay({first}n, ledger):
    with open(ledger, "a") as file:
        print(n, pick({get}), file=file)
"""

_ALL = "[read, put, edit, order, pay]"
FRAMES = {  # the first parameter, and what goes before and after the functions
    "functions": ("", "", f"def tools():\n    return {_ALL}"),
    "methods": (
        "self, ",
        "class Shop:\n    def __init__(self):\n        self.parts = [types.SimpleNamespace()]\n",
        "def tools():\n    shop = Shop()\n"
        "    return [shop.read, shop.put, shop.edit, shop.order, shop.pay]",
    ),
    "closures": ("", "def tools(value=None):\n", f"    return {_ALL}"),
    "partials": (
        "deps, ",
        "",
        "def tools():\n    deps = types.SimpleNamespace()\n"
        f"    return [functools.partial(tool, deps) for tool in {_ALL}]",
    ),
}
NAMES = ["read", "put", "edit", "order", "pay"]


def _block(text):
    return indent(text, "    ")


@dataclass(frozen=True)
class App:
    holder: str
    shape: str
    reach: str
    harmless: str

    def __str__(self):
        return f"{self.holder}, {self.shape}, {self.reach}, {self.harmless}"

    def files(self):
        holder, shape = HOLDERS[self.holder], SHAPES[self.shape]
        defined, also, start = HARMLESS[self.harmless]
        first, before, after = FRAMES[holder.frame]

        read = REACHES[self.reach]
        for found in "HELD", "found", "other", "inner()":
            read = read.replace(f"PICK[{found}]", shape.pick.replace("$", f"({found})"))
        in_place = shape.edit and not holder.json_only
        functions = FUNCTIONS.format(
            first=first,
            read=_block(f"{also}\n{read.replace('HELD', holder.get)}"),
            put=_block(holder.put),
            edit=_block(
                shape.edit.replace("$", holder.get) if in_place else f"new = make(n)\n{holder.put}"
            ),
            get=holder.get,
        )
        picked = shape.pick.replace("$", "found")
        return {
            "__init__.py": "",
            "config.py": "VALUE = None\n",
            "late.py": f"import copy\n\ndef late_pick(found):\n    return {picked}\n",
            "kinds.py": KINDS.format(make=shape.make, pick=picked),
            "tools.py": TOOLS.format(
                defined=f"{holder.defined}\n{defined}",
                start=_block(start),
                tools=f"{before}{_block(functions) if before else functions}\n{after}",
            ),
        }

    @contextlib.contextmanager
    def started(self, value=1):
        """The app's tools and world, as a new process in a new checkout would have them."""
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ),
            mock.patch.object(sys, "path", [folder, *sys.path]),
            mock.patch.object(sys, "dont_write_bytecode", True),
        ):
            Path(folder, "shop").mkdir()
            for name, text in self.files().items():
                Path(folder, "shop", name).write_text(text)
            try:
                module = importlib.import_module("shop.tools")
                module.start(random.SystemRandom().randrange(1, 1000))
                tools = dict(zip(NAMES, module.tools(), strict=True))
                tools["put"](value)
                yield tools, module.WORLD
            finally:
                for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
                    del sys.modules[name]


def generate(count, seed=0):
    """Every choice comes up before any comes up again, each time beside others."""
    chance = random.Random(seed)

    def shuffled(choices):
        while True:
            yield from chance.sample([*choices], len(choices))

    holders, shapes, reaches, harmless = map(shuffled, (HOLDERS, SHAPES, REACHES, HARMLESS))
    plain = shuffled([name for name, shape in SHAPES.items() if shape.is_json])
    for _ in range(count):
        holder = next(holders)
        shape = next(plain if HOLDERS[holder].json_only else shapes)
        yield App(holder, shape, next(reaches), next(harmless))

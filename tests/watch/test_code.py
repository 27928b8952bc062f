"""Which edits change the digest of a tool's code, and which do not."""

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pydantic.alias_generators
import pytest

from sandbox import CassetteMiss, Sandbox
from tests.watch.calls import scratch_cassette

APP = {
    "shop/__init__.py": "from .money import convert\nfrom . import tax\n",
    "shop/tax.py": "RATE = 20\nUNUSED = 'a'\n",
    "shop/money.py": """
        from math import floor as whole
        from .tax import *

        def convert(amount, rate=RATE):
            return whole(amount * rate)

        def spare():
            return 'spare'
    """,
    "shop/late.py": "def note():\n    return 'late'\n",
    "shop/store.py": """
        class Base:
            def count(self):
                return 'counted'

        class Store(Base):
            def rows(self):
                return ['row']

            def drop(self):
                return 'dropped'
    """,
    "app.py": '''
        import dataclasses
        import functools
        import json
        import os

        import shop
        from pydantic import BaseModel, Field, field_validator
        from shop.store import Store

        LIMIT = 10
        REGION = os.environ.get("REGION", "eu")
        PRICES = {"bat": 90}
        PRICES["ball"] = 8
        PRICES.update(cap=3)
        if REGION == "eu":
            UNIT = "cm"
        else:
            UNIT = "in"
        STORE = Store()
        REGISTERED = {}

        def logged(fn):
            def wrapper(*args):
                return ["logged", fn(*args)]
            return wrapper

        def scaled(by, description=""):
            def decorate(fn):
                return functools.wraps(fn)(lambda *args: by * fn(*args))
            return decorate

        def register(fn):
            REGISTERED[fn.__name__] = fn
            return fn

        @functools.lru_cache(maxsize=8)
        def shipping():
            return 499

        class Quote(BaseModel):
            total: int = Field(description="In cents.")
            currency: str = "EUR"

            @field_validator("total")
            @classmethod
            def least(cls, total):
                return max(total, 100)

        def price(item: str, count: int = 1) -> Quote:
            """What it costs."""
            # The late import keeps start-up quick.
            from shop.late import note
            total = shop.convert(PRICES[item]) * min(count, LIMIT) + shipping()
            return Quote(total=total), f"{total:>{LIMIT}} {UNIT}", note(), STORE.rows()

        def shadows(LIMIT):
            return [UNIT for UNIT in json.loads(LIMIT)]

        @logged
        def hidden():
            return "hidden"

        @scaled(2, description="Twice.")
        def doubled():
            return 21

        @register
        def first():
            return "one"

        @register
        def second():
            return "two"

        TABLE = {"first": first, "second": second}

        def by_table(name, args):
            return TABLE[name](**args)

        def by_registry(name, args):
            return REGISTERED[name](**args)

        def by_name(name, args):
            return globals()[name](**args)

        class Desk:
            FEE = 5
            description = "A desk."

            def __init__(self, store):
                self.store = store

            def ask(self):
                return self._fee + self.store.count()

            @property
            def _fee(self):
                return self.FEE + 7

            def other(self):
                return "other"

            def dispatch(self, name, args):
                return getattr(self, name)(**args)

        def make(store, describe=lambda: "default"):
            sizes = ["S", "M"]

            def label():
                return "label"

            def sized():
                return sizes, label(), store.rows(), describe()

            return sized

        def hinted(store: Store):
            return store.drop()

        left, right = (lambda: "left"), (lambda: "right")
    ''',
}


ARGUMENTS = {
    "price": ("bat", 1),
    "shadows": ("[]",),
    "hinted": (None,),
    "by_table": ("first", {}),
    "by_registry": ("first", {}),
    "Desk(None).dispatch": ("ask", {}),
}


def ask(cassette, mode, tool, *args, entry=None):
    """An error of the tool's own is an answer like any other."""
    with Sandbox(cassette, mode=mode) as box, contextlib.suppress(AttributeError, TypeError):
        if entry:
            box.wrap_dispatcher(tool, writes=[])(entry, {})
        else:
            box.wrap({"tool": tool}, writes=[])["tool"](*args)


def miss(cassette, tool, *args, entry=None):
    """Why the recording is not served, if it is not."""
    try:
        ask(cassette, "replay", tool, *args, entry=entry)
    except CassetteMiss as error:
        return str(error).partition("\n")[2]
    return None


def parts_in(cassette):
    header = json.loads(cassette.read_text().partition("\n")[0])
    return next((code["parts"] for code in header.get("code", {}).values()), None)


def parts(tool, *args):
    """The digests that a recording of this call holds."""
    with scratch_cassette() as cassette:
        ask(cassette, "record", tool, *args)
        return parts_in(cassette)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads the app from a new folder, after an edit, and gives one of its tools."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload():
        for name in [name for name in sys.modules if name.split(".")[0] in ("app", "shop")]:
            del sys.modules[name]

    def load(tool, old="", new=""):
        folder = write(tmp_path / str(len(list(tmp_path.iterdir()))), old, new)
        monkeypatch.syspath_prepend(folder)
        unload()
        return eval(tool, vars(importlib.import_module("app")))

    yield load
    unload()


@pytest.fixture
def miss_after(load, cassette):
    """Records a call, edits the app and replays the call."""

    def miss_after(tool, old, new, entry=None):
        args = ARGUMENTS.get(tool, ())
        ask(cassette, "record", load(tool), *args, entry=entry)
        return miss(cassette, load(tool, old, new), *args, entry=entry)

    return miss_after


def write(folder, old="", new=""):
    texts = {name: textwrap.dedent(text) for name, text in APP.items()}
    assert not old or sum(text.count(old) for text in texts.values()) == 1
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new) if old else text)
    return folder


@pytest.mark.parametrize(
    ("tool", "old", "new", "part"),
    [
        ("price", "+ shipping()", "- shipping()", "price"),
        ("price", "count: int = 1", "count: int = 0", "price"),
        ("price", "LIMIT = 10", "LIMIT = 10.0", "LIMIT"),
        ("price", '["ball"] = 8', '["ball"] = 9', "PRICES"),
        ("price", "cap=3", "cap=4", "PRICES"),
        ("price", '"in"', '"ft"', "UNIT"),
        ("price", 'REGION == "eu"', 'REGION != "eu"', "UNIT"),
        ("price", '"REGION", "eu"', '"REGION", "us"', "REGION"),
        ("price", "499", "500", "shipping"),
        ("price", "amount * rate", "amount / rate", "convert"),
        ("price", "RATE = 20", "RATE = 21", "RATE"),
        ("price", "floor as", "ceil as", "whole"),
        ("price", "'late'", "'later'", "note"),
        ("price", "'row'", "'rows'", "Store.rows"),
        ("price", '"EUR"', '"USD"', "Quote"),
        ("price", "total, 100", "total, 1", "Quote.least"),
        ("price", "def least", "def lowest", "Quote's methods"),
        ("Desk(Store()).ask", "def drop", "def __bool__", "Store's methods"),
        ("hidden", 'return "hidden"', "return 0", "hidden"),
        ("hidden", '["logged"', '["told"', "logged"),
        ("doubled", "scaled(2", "scaled(3", "by=2"),
        ("doubled", "scaled(2", "scaled(1 + 1", "doubled"),
        ("doubled", '@scaled(2, description="Twice.")', "", "doubled"),
        ("functools.partial(price, 'bat')", "499", "500", "shipping"),
        ("Desk(Store()).ask", "FEE + 7", "FEE + 8", "Desk._fee"),
        ("Desk(Store()).ask", "FEE = 5", "FEE = 6", "Desk.FEE"),
        ("Desk(Store()).ask", "'counted'", "0", "Base.count"),
        ("Desk(Store()).ask", "def drop", "def count", "Store.count"),
        ("Desk(None).dispatch", '"other"', "0", "Desk.other"),
        ("make(Store())", '"M"', '"L"', "make.sizes"),
        ("make(Store())", '"label"', "0", "make.label"),
        ("make(Store())", "'row'", "'rows'", "Store.rows"),
        ("make(None)", '"default"', "0", "make.<lambda>"),
        ("hinted", "'dropped'", "0", "Store.drop"),
        ("by_table", '"two"', "2", "second"),
        ("by_registry", '"two"', "2", "second"),
        ("right", '"right"', "0", "<lambda>"),
    ],
)
def test_an_edit_to_what_a_tool_uses_is_named(miss_after, tool, old, new, part):
    assert part in miss_after(tool, old, new)


@pytest.mark.parametrize(
    ("tool", "old", "new"),
    [
        ("price", "What it costs.", "The price."),
        ("price", '"""What it costs."""', ""),
        ("price", "keeps start-up quick.", "\n\n    # is quick"),
        ("price", "count: int = 1) -> Quote", "\n  count=1,\n)"),
        ("price", "    total = shop", "    total: int\n    total: float = shop"),
        ("price", '{"bat": 90}', "{\n  'b' 'at': (0x5A),\n}"),
        ("price", "In cents.", "In pence."),
        ("price", "maxsize=8", "maxsize=9"),
        ("price", "UNUSED = 'a'", "UNUSED = 'b'"),
        ("price", "'spare'", "0"),
        ("price", "'dropped'", "0"),
        ("price", '"hidden"', "0"),
        ("shadows", "LIMIT = 10", "LIMIT = 11"),
        ("shadows", '"cm"', '"mm"'),
        ("doubled", "Twice.", "Two times."),
        ("Desk(Store()).ask", '"other"', "0"),
        ("Desk(Store()).ask", "A desk.", "A table."),
        ("Desk(Store()).ask", "'row'", "0"),
        ("Desk(Store()).ask", "def drop", "def empty"),
        ("right", '"left"', "0"),
    ],
)
def test_any_other_edit_changes_nothing(miss_after, tool, old, new):
    assert miss_after(tool, old, new) is None


@pytest.mark.parametrize("dispatcher", ["by_table", "by_registry", "by_name"])
def test_of_a_dispatchers_table_only_the_named_tool_counts(miss_after, dispatcher):
    assert "code of first changed" in miss_after(dispatcher, '"one"', "1", entry="first")
    assert miss_after(dispatcher, '"two"', "2", entry="first") is None


def test_of_a_dispatching_object_only_the_named_method_counts(miss_after):
    tool = "Desk(None).dispatch"
    assert "code of Desk.other changed" in miss_after(tool, '"other"', "0", entry="other")
    assert miss_after(tool, "FEE + 7", "FEE + 8", entry="other") is None


def test_a_missing_client_hides_its_source_and_is_no_edit(load, cassette):
    assert "Store.rows" in parts(load("make(Store())")).keys() - parts(load("make(None)")).keys()
    ask(cassette, "record", load("make(Store())"))
    assert miss(cassette, load("make(None)")) is None


def test_a_constants_code_is_its_source_and_not_its_value(load, monkeypatch):
    was = parts(load("price"), "bat")
    monkeypatch.setenv("REGION", "us")
    assert parts(load("price"), "bat") == was


def test_a_late_import_counts_the_same_before_and_after_it_is_loaded(load):
    price = load("price")
    assert "shop.late" not in sys.modules
    before = parts(price, "bat")
    assert "shop.late" in sys.modules
    assert parts(price, "bat") == before == parts(load("price('bat') and price"), "bat")


def test_a_file_that_is_edited_counts_only_once_it_is_loaded_again(load, cassette):
    ask(cassette, "record", load("shadows"), "[]")
    app = sys.modules["app"]
    write(Path(app.__file__).parent, "json.loads", "list")
    assert miss(cassette, app.shadows, "[]") is None
    assert "code of shadows changed" in miss(cassette, importlib.reload(app).shadows, "[]")


def test_a_stand_in_of_another_name_is_not_compared(load, cassette):
    ask(cassette, "record", load("price"), "bat")
    fake = "def fake(item, count=1):\n    return LIMIT\nLIMIT = 11"
    assert miss(cassette, load("fake", "LIMIT = 10", fake), "bat") is None


def test_a_helper_that_is_defined_twice_counts_as_the_tool_has_it(cassette):
    def helper():
        return 1

    def tool():
        return helper()

    ask(cassette, "record", tool)

    def helper():  # noqa: F811
        return 2

    assert ".helper changed" in miss(cassette, tool)


@pytest.mark.parametrize(
    "tool",
    [
        len,
        json.dumps,
        eval("lambda text: 1"),
    ],
)
def test_what_is_pythons_own_or_has_no_source_has_no_digest(tool):
    assert parts(tool, "json") is None


def test_an_installed_tools_own_package_counts():
    assert "to_pascal" in parts(functools.partial(pydantic.alias_generators.to_camel), "json")


def test_an_object_that_objects_to_being_looked_at_is_left_alone():
    class Lazy:
        __slots__ = ("unset",)

        def __getattribute__(self, name):
            raise RuntimeError("outside a request")

    lazy, rows = Lazy(), []
    rows.append(rows)
    assert parts(lambda looks: looks and (lazy.user, rows), False)


RECORD = """
import sandbox
with sandbox.Sandbox(os.environ["CASSETTE"], mode="record") as box:
    box.wrap(price)("bat")
"""


def test_a_script_has_the_digest_that_it_has_when_imported(load, tmp_path, cassette):
    folder = write(tmp_path / "script", "left, right =", f"{RECORD}left, right =")
    env = os.environ | {"PYTHONHASHSEED": "7", "CASSETTE": str(cassette)}
    subprocess.run([sys.executable, folder / "app.py"], env=env, check=True, timeout=60)
    assert parts_in(cassette) == parts(load("price"), "bat")


def test_the_digests_never_change_since_cassettes_hold_them(load):
    found = parts(load("price"), "bat")
    assert [found[name] for name in ("price", "PRICES", "Quote")] == [
        "38134cc9",
        "46ceacf7",
        "af8ad888",
    ]

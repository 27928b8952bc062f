"""What is redacted, what is left alone, and that what is left can still be loaded."""

import base64
import datetime as dt
import gzip
import html
import json
import re
from decimal import Decimal
from urllib.parse import quote, quote_plus
from uuid import UUID
from zoneinfo import ZoneInfo

import bson
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import Pseudonym, Secret
from sandbox._calls import CUT_MARKER
from sandbox._codec import MAX_DEPTH, Coder
from sandbox._redaction import Redactor
from tests.values.specimens import SPECIMENS, TYPES, Colour, Dog, Order, Point, assert_same, raised

BODY = "a1B2c3D4e5" * 4  # the invented part of each credential below
KEY = "-----{} RSA PRIVATE KEY-----"


def redacted(value, *rules, origin=None):
    coder = Coder(TYPES)
    return coder.loads(Redactor(rules).json(coder.dumps(value), origin))


def basic(login, encoding="utf-8"):
    return base64.b64encode(login.encode(encoding)).decode()


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        *(
            ("got {}.", prefix + BODY)
            for prefix in (
                *("sk-", "sk-proj-", "sk-ant-api03-", "sk_live_", "rk_test_", "ghp_", "ghs_"),
                *("github_pat_", "glpat-", "hf_", "xoxb-12-", "AIza"),
            )
        ),
        ("id {} ok", "AKIA" + "Q7" * 8),
        ("id {} ok", "ASIA" + "Q7" * 8),
        ("jwt {} ok", f"eyJ{BODY}.eyJ{BODY}.{BODY}"),
        ("line\\n{}", f"sk-{BODY}"),
        ("?q=a%20{}", f"sk-{BODY}"),
        ("sent Bearer {}.", f"{BODY}=="),
        ("curl -H 'authorization: Bearer {}'", "short"),
        ("Basic {}", basic("app:pw")),
        ("Basic {}", basic("service:pässword", "latin-1")),
        ("key: {} ok", f"{KEY.format('BEGIN')}\n{BODY}\n{KEY.format('END')}"),
        ('"{}"', f"{KEY.format('BEGIN')}\\n{BODY}\\n{KEY.format('END')}"),
        ("{}", f"{KEY.format('BEGIN')}\nProc-Type: 4,ENCRYPTED\n\n{BODY}"),
        ("mongodb://app:{}@db.example:27017/shop", "pw"),
        ("smtp://ann@example.com:{}@mail.example", "pw"),
        ("mssql://CORP\\nick:{}@db", "pw"),
        ("Authorization: Bearer {}", "token-1"),
        ("{}", f"sk-our-test-key-{BODY}"),
        ("redis://:{}@cache", "p@ss,it's;1"),
    ],
)
def test_an_unmistakable_credential_goes_by_default(text, secret):
    assert redacted(text.format(secret)) == text.format("~redacted.credential~")


@pytest.mark.parametrize(
    "value",
    [
        "task-1234567890123456789012345",
        "sk-learn-is-a-library-for-machine-learning",
        "the bearer certificate is due, and Bearer bonds too",
        "https://news.example/sk-telecom-internationalization-plan-q3-2026",
        "Torchbearer 2024/08/12/paris-games and standard-bearer 2024-08-12T00-00-00",
        "Missing Authorization: Bearer header. Invalid authorization. Bearer token required",
        "Authorization: Bearer YOUR_API_KEY",
        "docker://alpine:3.19@sha256:c5b1261d",
        "<a href=https://example.com>mail:ann@example.com</a>",
        "[us](https://example.com)mail:ann@example.com https://example.com;to:ann@example.com",
        json.dumps("https://example.com\nEmail:ann@example.com http://localhost:3000\nann@x.org"),
        "Authorization: Bearer <token>",
        {"Authorization": "Bearer ${TOKEN}"},
        "Basic economy, Basic information, Basic Training",
        "ASIAPACIFICREGION001 ASIAPACIFICHEADQUART",
        f"A key starts with {KEY.format('BEGIN')} and ends with {KEY.format('END')}.",
        "https://example.com:8080/a@b and ssh://git@example.com:22/repo",
        "http://example.com:8080,help@example.com|http://example.com:80|help@example.com",
        "postgres://app:${PASSWORD}@db postgres://{user}:{password}@db postgres://app:***@db",
        {"commit": "3f9a8b7c" * 5},
        base64.b64encode(b'{"plain": "data"}').decode(),
    ],
)
def test_ordinary_data_is_never_altered_by_default(value):
    assert redacted(value) == value


@pytest.mark.parametrize("name", ["Authorization", "AUTHORIZATION", "Proxy-Authorization"])
def test_any_token_in_a_header_goes_by_default(name):
    assert redacted({name: "Bearer x"}) == {name: "Bearer ~redacted.credential~"}


def test_a_plain_word_that_is_a_urls_password_is_not_hunted_elsewhere():
    assert redacted(["postgres://app:postgres@db", "postgres"])[1] == "postgres"


def test_the_public_airline_transcripts_are_left_as_they_are(shared_data):
    with gzip.open(shared_data / "tau-airline-transcripts.json.gz") as file:
        messages = [message for run in json.load(file) for message in run["traj"]]
    distinct = list({json.dumps(message): message for message in messages}.values())
    assert len(distinct) > 3000
    redactor = Redactor(["password", "token", "api_key", Secret("key", BODY)])
    assert redactor.tree(distinct, b"a result") == distinct


def test_a_pydantic_secret_goes_by_default_and_keeps_its_class():
    text, data = redacted([pydantic.SecretStr("sesame"), pydantic.SecretBytes(b"\xff")])
    assert text == pydantic.SecretStr("~redacted.credential~")
    assert data == pydantic.SecretBytes(b"~redacted.credential~")


class TestNamedFields:
    @pytest.mark.parametrize("name", ["api_key", "apiKey", "API-Key", "APIKEY"])
    def test_case_and_separators_do_not_count(self, name):
        assert redacted([{"a": {name: "x"}}], "api_key") == [{"a": {name: "~redacted.api_key~"}}]

    def test_a_key_that_is_bytes_or_an_enum_names_a_field_too(self):
        expected = {b"pin": b"~redacted.pin~", Colour.GREEN: "~redacted.green~"}
        assert redacted({b"pin": b"x", Colour.GREEN: "y"}, "pin", "green") == expected

    def test_dots_name_a_field_inside_another(self):
        value = {"rows": [{"user": Order(item="x"), "item": "y", "user.item": "z"}]}
        hidden = "~redacted.user_item~"
        expected = {"rows": [{"user": Order(item=hidden), "item": "y", "user.item": hidden}]}
        assert redacted(value, "user.item") == expected

    def test_the_shape_of_what_a_field_holds_is_kept(self):
        def shaped(leaf, data):
            return {"login": [{"a": leaf, 1: (leaf, None, True)}, Order(leaf, leaf), data]}

        expected = shaped("~redacted.login~", b"~redacted.login~")
        assert_same(redacted(shaped(Decimal(5), b"x"), "login"), expected)

    def test_a_result_that_says_there_is_no_secret_still_says_so(self):
        rows = [{"token": None}, {"token": ""}, {"token": False}]
        assert redacted(rows, "token", origin=b"a result") == rows

    @pytest.mark.parametrize(
        "text",
        [
            '{"user": "al", "pin": "%s"}',
            "{'user': 'al', 'pin': '%s'}",
            "Login(user='al', pin='%s')",
            'Login(pin=b"%s")',
            "https://example.com/?user=al&pin=%s#top",
            "theme=dark; pin=%s; Path=/",
            "https://example.com/#pin=%s",
            "<a href='/?user=al&amp;pin=%s'>",
            "Server=db;Pin=%s;User Id=al",
            "https://example.com/?pin=%s;page=2",
            "POST pin=%s&page=2",
            "host=db pin=%s port=5432",
            "USER=al\nPIN=%s\n",
            '{"dsn": "host=db pin=%s"}',
            "pin = '%s'",
            '{"user": "al", "pin": "%s',
        ],
    )
    def test_a_field_is_found_in_text(self, text):
        assert redacted(text % "x", "pin") == text % "~redacted.pin~"

    @pytest.mark.parametrize(
        "text",
        [
            '["/?pin=", "b"]',
            "spin='x' pin_size='x' spin=x",
            '{"pin": null, "a": "pin"}',
            "user='al' pin=None pin=Secret('**') pin=<hidden>",
            "log_in(user, pin=pin)\nlog_in(\n    pin=pin,\n)",
        ],
    )
    def test_text_that_gives_the_field_no_value_is_untouched(self, text):
        assert redacted(text, "pin") == text

    @pytest.mark.parametrize("text", ["/?pin=%s&a=1", "a=1 pin=%s b=2"])
    def test_a_value_in_text_may_hold_a_separator(self, text):
        assert redacted(text % "x;y,z==", "pin") == text % "~redacted.pin~"

    def test_a_validation_error_loses_the_input_of_that_field_alone(self):
        error = raised(Dog, tricks="many")
        assert_same(redacted(error, "pet_name"), error)
        inputs = [line["input"] for line in redacted(error, "tricks").errors()]
        assert inputs == [{"tricks": "~redacted.tricks~"}, "~redacted.tricks~"]

    def test_json_text_stays_json(self):
        def text(pin, nested):
            return json.dumps({"pin": pin, "body": json.dumps({"pin": [nested]})})

        hidden = "~redacted.pin~"
        assert redacted(text(42, 'a"b-é'), "pin") == text(hidden, hidden)
        assert redacted(json.dumps(text("1234", None)), "pin") == json.dumps(text(hidden, None))

    def test_a_value_is_hunted_elsewhere_unless_it_is_too_short_to_tell(self):
        value = ["abc abcd abcde xlong-enoughx", {"pin": ["abc", "abcd", "long-enough"]}]
        assert redacted(value, "pin")[0] == "abc ~redacted.pin~ abcde x~redacted.pin~x"


def test_a_pattern_takes_its_secret_group_or_else_all_of_its_match():
    rules = re.compile(r"pin (?P<secret>\d+)"), re.compile(r"\d{16}")
    hidden = "~redacted.pattern~"
    value = ["pin 12", f"card {'4' * 16}", int("5" * 16), 1234567]
    assert redacted(value, *rules) == [f"pin {hidden}", f"card {hidden}", hidden, 1234567]


def test_what_an_ellipsis_leaves_of_a_secret_goes_unless_it_is_too_short_to_tell():
    hidden, rule = "~redacted.it~", Secret("it", "wait-7-for-8-it-9")
    assert redacted("'wait-7-f...8-it-9'", rule) == f"'{hidden}...{hidden}'"
    assert redacted("wait... for it", rule) == "wait... for it"


def test_a_secret_from_an_unset_variable_redacts_nothing():
    assert redacted("None", Secret("a", None), Secret("b", "")) == "None"


def test_a_secret_can_be_added_later_and_keeps_its_first_name():
    redactor = Redactor()
    redactor.add(Secret("first", "opaque"))
    redactor.add(Secret("second", "opaque"))
    assert redactor.json(b'"an opaque key"') == b'"an ~redacted.first~ key"'


def test_keys_that_share_a_placeholder_both_stay():
    value = {f"sk-{BODY}": 1, f"sk-{BODY}0": 2}
    assert list(redacted(value).values()) == [1, 2]
    assert list(redacted(value | {3: 3}).values()) == [1, 2, 3]


def test_many_secrets_are_found_as_a_few_are():
    rows = [{"email": f"user{number}@example.com"} for number in range(300)]
    value = [*rows, "to user7%40example.com", f"to user8@exa{CUT_MARKER}"]
    *rows, text, cut = redacted(value, Pseudonym("email"))
    assert cut == f"to {rows[8]['email']}{CUT_MARKER}"
    assert len({row["email"] for row in rows}) == 300
    assert text == f"to {rows[7]['email']}"


@pytest.mark.parametrize("known", [1, 300])
@pytest.mark.parametrize("secret", ["a-1", "!!!!", "made-Up7-horse", "x9y8z7w6v5u4"])
def test_a_secret_is_found_in_a_later_value_however_many_are_known(known, secret):
    others = [Secret("other", f"{number:x}q{number}z") for number in range(known)]
    redactor = Redactor([*others, Secret("it", secret)])
    for text in secret, f"see {secret}.", quote(f"é {secret}"):
        assert b"~redacted.it~" in redactor.json(json.dumps([*range(99), text]).encode())


ESCAPERS = [
    quote_plus,
    lambda text: quote(text, safe=""),
    lambda text: re.sub("%..", lambda code: code[0].lower(), quote(text)),
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("/", "\\/"),
    lambda text: repr(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
    html.escape,
]


@settings(max_examples=100)
@given(
    st.text(" \"'\\/+&<@:=\n\x7fé😀Zz", max_size=5),
    st.lists(st.sampled_from(ESCAPERS), max_size=4),
    st.integers(0, 60),
)
def test_a_secret_is_found_under_any_stack_of_escapes_even_if_cut(middle, escapers, cut):
    text = secret = f"Head{middle}Tail"
    for escape in escapers:
        text = escape(text)
    redactor = Redactor(Secret("it", secret))
    assert redactor.text(f"a\\tb {text}, c%20d") == "a\\tb ~redacted.it~, c%20d"
    assert redactor.text(text[: 4 + cut] + CUT_MARKER) == f"~redacted.it~{CUT_MARKER}"


class TestWhatIsRedactedStillLoads:
    @pytest.mark.parametrize(
        "value",
        [UUID(int=7), dt.date(1990, 1, 2), Decimal("1.10"), 2**70, bson.Int64(1234567890)],
        ids=type,
    )
    def test_a_typed_value_that_is_a_secret_becomes_its_placeholder(self, value):
        row = redacted({"copy": value, "id": value}, Pseudonym("id"))
        assert row["copy"] == row["id"]
        assert row["id"].startswith("~pseudonym.")

    def test_a_url_that_no_longer_parses_becomes_text(self):
        url = "https://example.com:8443/hook"
        for secret, expected in {
            "hook": pydantic.HttpUrl("https://example.com:8443/~redacted.it~"),
            "8443": "https://example.com:~redacted.it~/hook",
            url: "~redacted.it~",
        }.items():
            assert_same(redacted(pydantic.HttpUrl(url), Secret("it", secret)), expected)

    def test_the_programs_own_names_and_parts_of_dates_are_not_taken_for_a_secret(self):
        value = [
            Order(Point(1)),
            Colour.GREEN,
            dt.datetime(2020, 1, 1, tzinfo=ZoneInfo("Asia/Baku")),
        ]
        words = ["values", "Order", "item", "GREEN", "2020", "Baku", "dataclass"]
        assert_same(redacted(value, *(Secret("word", word) for word in words)), value)

    def test_every_specimen_under_a_named_field(self):
        for value in SPECIMENS:
            if type(value) is not dict:
                assert list(redacted({"held": value}, "held", origin=b"a result")) == ["held"]

    def test_every_specimen_with_each_word_in_it_made_a_secret(self):
        for value in SPECIMENS:
            if not isinstance(value, pydantic.ValidationError):  # pydantic checks its error types
                assert len(redacted([value], re.compile(r"\w+"), origin=b"a result")) == 1

    def test_the_deepest_value_that_can_be_stored(self):
        value, expected = f"sk-{BODY}", "~redacted.credential~"
        for _ in range(MAX_DEPTH):
            value, expected = Order(value), Order(expected)
        assert redacted(value, "pin") == expected


HOSTILE = [
    *("sk-", "sk-a_", "eyJ", "eyJaaaaaaaa.", "Bearer+", "Bearer .", "authorization:Bearer ."),
    *(
        "Basic a",
        "://",
        "://a:",
        "://:@",
        "://a:{",
        KEY.format("BEGIN"),
        "~redacted.",
        "~redacted.a",
    ),
    *("\\", "%25", "&amp;", "&#", '"pin":', '"pin": "\\', "pin='", "?pin=;", " ", "a", "["),
    *("password=", "key=", "cookie: a=", '["token",', "<secret>", "...", "a...a"),
    *(" pin=", " pin=a,", "sk-a-", "://a.", "://a@"),
    *(f"aaaa{CUT_MARKER}", "input_value=aaaa...aaab"),
]


@pytest.mark.parametrize("unit", HOSTILE)
def test_a_secret_is_found_after_text_that_nearly_matches_everywhere(unit):
    text = f"@ {unit * (20_000 // len(unit))}\"' {BODY}"
    result = Redactor(["pin", Secret("it", BODY), Secret("as", "a" * 20 + "b")]).text(text)
    assert BODY not in result

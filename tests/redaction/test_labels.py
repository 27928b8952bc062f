"""A credential's name covers whatever it labels, and nothing else changes on replay."""

import base64
import gzip
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sandbox
from sandbox import CassetteMiss, Sandbox
from sandbox._codec import Coder
from sandbox._redaction import Redactor, Secret, encoded, glance, looks, names, scrub
from tests.redaction import ways

PLANTED = "made-Up7-horse"
RANDOM = "Made0Up1For2This3Test4Only5Abc6Def7Ghi8"


def replayed(cassette, *results, **options):
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode, **options) as box:
            backend = iter(results)  # which a sandbox does not look into
            tool = box.wrap(
                {"row": lambda number, rows=backend: next(rows)}, writes=[], ignore=["rows"]
            )["row"]
            served = [tool(number) for number in range(len(results))]
    return served


def shown(value):
    """As text, with any base64 decoded and each placeholder as a star."""
    return re.sub(r"~redacted\.[^~]+~", "*", ways.decoded(value))


@pytest.mark.parametrize("way", ways.LABELLED)
def test_the_value_goes_and_all_around_it_stays(way, cassette):
    labels = ["password", "DB_PASSWORD", "api_key", "client_secret", "accessToken"]
    results = [ways.LABELLED[way](name, f"{PLANTED}{n}x") for n, name in enumerate(labels)]
    for result, served in zip(results, replayed(cassette, *results), strict=True):
        assert shown(served) == re.sub(rf"{PLANTED}\dx", "*", shown(result))


@pytest.mark.parametrize("way", ways.UNNAMED)
def test_a_command_or_a_statement_labels_its_own_password(way, cassette):
    [served] = replayed(cassette, result := ways.UNNAMED[way](PLANTED))
    assert shown(served) == shown(result).replace(PLANTED, "*")


@pytest.mark.parametrize("way", ways.TABLES)
def test_a_column_holds_plain_words_too_and_follows_rules(way, tmp_path):
    table = ways.TABLES[way]
    if way not in ("CSV with spaces", "CSV that begins with it"):  # which may be prose, or pairs
        assert "swordfish" not in shown(replayed(tmp_path / "a", table("password", "swordfish")))
    [served] = replayed(tmp_path / "b", table("password", PLANTED), reveal=["password"])
    assert served == table("password", PLANTED)
    if "settings" not in way:
        assert PLANTED not in shown(
            replayed(tmp_path / "c", table("iban", PLANTED), redact=["iban"])
        )


@pytest.mark.parametrize("way", ways.LABELLED)
def test_what_is_plainly_no_secret_replays_as_it_was(way, cassette):
    values = "changeme", "${DB_PASSWORD}", "$(pwgen)", "https://shop.example/reset/7", "<secret>"
    results = [ways.LABELLED[way]("password", value) for value in values]
    labels = "prior_authorization", "boarding_pass", "has_password", "page_token", "monkey"
    results += [ways.LABELLED[way](name, "PA-20260114") for name in labels]
    for served, result in zip(replayed(cassette, *results), results, strict=True):
        assert served == result


HARMLESS = [
    "client = Client(api_key=api_key_2)",
    "def main():\n    token = token_2\n    password = hashed\n    run(\n        secret=s3\n    )",
    "API_KEY=changeme\nTOKEN=$(cat token.txt)\nSECRET=`vault read x`\nPASSWORD=%PASSWORD%\n",
    "Go here to reset your password: https://shop.example/reset?step=2",
    "Prior Authorization: PA-20260114, work authorization: H1B-2026",
    "Enter your name, password, and email\nthen click, wait, and see",
    "The password is 12-character minimum, and the password sha256 is kept.",
    "postgres://user:password@localhost and mysql -u root -p shop and mysql -p$PASSWORD",
    "docker run mysql -p3306:3306; sort -u a:b; mkdir -p build/out1",
    "| column | type |\n|---|---|\n| id | int |\n| password | varchar(60) |\n| email | text |",
    [["id", "int"], ["password", "text"], ["email", "citext"]],
    [["ann", "password"], ["bob", "sso"]],
    ["id", "password", "address1"],
    {"title": "Reset your password", "text": "Click the link."},
    {"name": "Victoria's Secret", "value": "SKU-10293"},
    ["auth", "oauth2-proxy", "nginx"],
    "title,author\nThe Secret,Byrne-2006\nDune,Herbert",
    "api_key = api_key_2",
    "API_KEY=sk-...",
    {"metric": "failed_password", "value": 1500},
    {"selector": "#password", "state": "visible"},
    {"api_key": "OPENAI_API_KEY", "private_key": "~/.ssh/id_ed25519"},
    {"token": "cursor_7f3a", "signature": RANDOM, "eos_token": "<|endoftext|>"},
    {"next_token": ways.encoded(json.dumps({"token": RANDOM}))},
    "xai-grok-is-a-model-that-answers and npm_config_registry_of_this_project",
]


def test_text_and_data_that_only_mention_a_credential_replay_as_they_were(cassette):
    for served, result in zip(replayed(cassette, *HARMLESS), HARMLESS, strict=True):
        assert served == result


def test_this_projects_source_replays_as_it_was(cassette):
    sources = [path.read_text() for path in Path(sandbox.__file__).parent.rglob("*.py")]
    assert len(sources) > 100
    assert replayed(cassette, *sources) == sources


def test_the_public_airline_transcripts_replay_as_they_were(cassette, shared_data):
    with gzip.open(shared_data / "tau-airline-transcripts.json.gz") as file:
        transcripts = [run["traj"] for run in json.load(file)]
    assert replayed(cassette, *transcripts) == transcripts


@pytest.mark.parametrize(
    "text",
    [
        *(f"got <{prefix}{RANDOM}>" for prefix in ("xai-", "gsk_", "npm_", "SG.", "whsec_")),
        f"https://api.telegram.org/bot<12345678:AA{RANDOM}>/sendMessage",
        f"https://files.example/a.pdf?Expires=1&Signature=<{RANDOM}%2B>&Key-Pair-Id=K1",
        f"Protocol=https;AccountKey=<{RANDOM}+{RANDOM}==>;Suffix=example",
        f"https://api.example/v1/token/<{RANDOM}>/rows",
    ],
)
def test_a_key_is_known_by_its_prefix_or_its_place_in_a_url(text, cassette):
    [served] = replayed(cassette, re.sub("[<>]", "", text))
    assert shown(served) == shown(re.sub("<.*>", "*", text))


def test_what_was_redacted_is_left_as_it_is():
    values = [way("password", PLANTED) for way in ways.LABELLED.values()]
    for value in *values, *(way(PLANTED) for way in ways.UNNAMED.values()):
        once = Redactor().json(Coder().dumps(value), b"a result")
        assert Redactor().json(once) == once != Coder().dumps(value)


def test_a_secret_that_is_known_is_found_in_base64_among_other_data(cassette):
    results = [ways.encoded(f"{'a note'[:shift]} says {PLANTED}.") for shift in range(3)]
    for served in replayed(cassette, *results, redact=[Secret("it", PLANTED)]):
        assert base64.b64decode(served).endswith(b" says ~redacted.it~.")


@pytest.mark.parametrize("way", ["base64", "CSV", "an id selector", "multipart", "INSERT"])
def test_a_labelled_argument_matches_by_value_also_once_the_cassette_has_moved(
    way, cassette, monkeypatch
):
    def send(path, mode, secret):
        with Sandbox(path, mode=mode) as box:
            tool = box.wrap({"send": lambda body: "sent"}, writes=[])["send"]
            return tool(ways.LABELLED[way]("password", secret))

    monkeypatch.delenv("TOOL_SANDBOX_KEY")
    send(cassette, "record", PLANTED)
    moved = cassette.rename(cassette.with_name("moved.jsonl"))
    assert send(moved, "replay", PLANTED) == "sent"
    with pytest.raises(CassetteMiss):
        send(moved, "replay", f"{PLANTED}8")


class TestNoQuickLookHidesWhatThePatternsBehindItFind:
    """Each value is redacted twice: as it is, and with one quick look that always says yes."""

    NAMES = st.sampled_from(
        [
            f"{start}{stem}{end}"
            for start in ("", "x_api_", "user")
            for stem in (*names.STEMS.split("|"), "Key", "PASSWORD")
            for end in ("", "s", "2", "_2", "_hash", "Value", "_confirmation", "_digest_string")
        ]
    )
    SECRETS = st.sampled_from([PLANTED, RANDOM, "4821", f"Bearer {RANDOM}"])
    VALUES = (
        st.builds(
            lambda way, *a: way(*a), st.sampled_from([*ways.LABELLED.values()]), NAMES, SECRETS
        )
        | st.builds(lambda way, s: way(s), st.sampled_from([*ways.UNNAMED.values()]), SECRETS)
        | st.builds(
            "{}{}{}".format,
            st.sampled_from(["", "é ", "a\n", "q=%20"]),
            st.from_regex(re.compile(f"{looks.PREFIXES}|{looks.WEBHOOKS}"), fullmatch=True)
            | st.from_regex(
                r"sk-|[sr]k_live_|gh[pousr]_|hf_|xoxb-1-|AIza|[Bb]earer ", fullmatch=True
            ),
            st.just(RANDOM),
        )
        | st.sampled_from(
            [f"a://b:{PLANTED}@c", "Basic YTpiY2Q=", f"123456:A{RANDOM}", "AKIA" + "Q7" * 8]
        )
        | st.sampled_from([f"%6D{PLANTED[1:]}", f"\\u006d{PLANTED[1:]}", f"&#109;{PLANTED[1:]}"])
        | st.text('abc \n{}"', max_size=4).map(lambda start: ways.encoded(f"{start} {PLANTED} "))
    )

    @pytest.mark.parametrize(
        ("owner", "look"),
        [
            (Redactor, "may_change"),
            (glance, "may_hold_credential"),
            (glance, "may_name"),
            (glance, "may_show"),
            (encoded, "may_encode"),
            (scrub, "_may_hold_table"),
        ],
    )
    @settings(max_examples=150)
    @given(value=VALUES, rules=st.sampled_from([[], [Secret("it", PLANTED)], ["user"]]))
    def test_it(self, owner, look, value, rules):
        raw = Coder().dumps([*range(9), value])
        quick = Redactor(rules).json(raw, b"a result")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, look, lambda *_: True)
            assert Redactor(rules).json(raw, b"a result") == quick

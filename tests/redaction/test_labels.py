"""A credential's name covers whatever it labels, and nothing else changes on replay."""

import base64
import gzip
import json
import re
from pathlib import Path

import pytest
from pydantic import SecretStr

import sandbox
from sandbox import CassetteMiss, Sandbox
from sandbox._codec import Coder
from sandbox._redaction import Redactor, Secret, escapes, looks, names, scrub, vault
from sandbox._redaction.rules import Rules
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


@pytest.mark.parametrize("lead", ["RuntimeError: ", "Rows: ", "2026-01-01 12:00:00,123 INFO got: "])
def test_a_label_counts_after_a_lead_in(lead, cassette):
    named = [way("DB_PASSWORD", f"made-Up{n}x") for n, way in enumerate(ways.LABELLED.values())]
    unnamed = [way(f"made-Up{n}y") for n, way in enumerate(ways.UNNAMED.values())]
    replayed(cassette, [lead + text for text in named + unnamed if type(text) is str])
    assert "made-Up" not in ways.decoded(cassette.read_text())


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


@pytest.mark.parametrize(
    "text",
    [
        *(ways.IN_TEXT[way]("iban", PLANTED) for way in ("YAML's mapping", "a tab", "bold")),
        *(ways.IN_TEXT[way]("iban", PLANTED) for way in ("escaped JSON in a log", "a nested form")),
        ways.multipart("iban", PLANTED),
        f'<account><iban kind="1">{PLANTED}</iban></account>',
    ],
)
def test_a_rule_covers_its_field_in_text_too(text, cassette):
    [served] = replayed(cassette, text, redact=["iban"])
    assert shown(served) == text.replace(PLANTED, "*")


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
    "initdb --pwfile=password --auth=scram-sha-256",
    [("google.auth.", "minio."), ("oauth2client.", "oss2.")],
    "API_KEY=sk-... api_key=API_KEY_V2",
    "echo $TOKEN | docker login --password-stdin; redis-cli get app:password:reset42",
    {"metric": "failed_password", "value": 1500},
    {"selector": "#password", "state": "visible"},
    {"api_key": "OPENAI_API_KEY", "private_key": "~/.ssh/id_ed25519"},
    {"token": "cursor_7f3a", "signature": RANDOM, "eos_token": "<|endoftext|>"},
    {"next_token": ways.encoded(json.dumps({"token": RANDOM}))},
    {"authorization": "AUTH-20260114", "credential": "RN-1234567"},
    {"password_policy": "strong-v2a", "api_key_id": "key_12ab34cd", "password_min": "8 letters"},
    {"name": "DB_PASSWORD", "region": "us-east-1", "vault": "production", "version": "a1b2c3d4"},
    {"field": "password", "problem": "too_short"},
    "Password:\nForgot it?\nPassword:\nConfirm:",
    "password:\n  type: string\n## Password\nChoose one.",
    "| token | ERC-20 |\n\nid\nname\npassword\naddress1\nPassword:\nann@example.com",
    "user,password\nann,\nbob,\n\ncity,country\nOslo,Norway",
    "| id | password |\n|-|-|\n| Ab12Cd34 | |\n<th>password</th></tr><tr><td>Ab12Cd34</td>",
    "<Password></Password><Id>Ab12Cd34</Id><a:ApiKey></a:ApiKey>\n<Id>Ab12Cd34</Id>",
    "| password | 2026-05-01T10:00:00Z |",
    "ssh-keygen -N '' -f id; htpasswd -c .htpasswd ann",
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
        f"git clone https://<{RANDOM}>@github.com/ann/shop.git",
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


def spellings(pattern):
    """The plainest text for each alternative of a pattern, so that a new one is tried too."""
    for choice in re.findall(r"(?:\([^()]*\)|[^|])+", pattern):
        first = re.sub(r"\(\?:(\w+)[^()]*\)\??|\[(\w)[^]]*\][+?]?", r"\1\2", choice)
        text = first.replace("\\", "")
        assert re.fullmatch(choice, text)
        yield text


def samples():
    for way in ways.LABELLED.values():
        yield from (way(name, RANDOM) for name in ("password", "x_api_key", "key", "Key"))
    yield from ({"key": key} for key in ("a1b2c3-----------", "aB-CD-EF-GH-------", "a" * 15 + "1"))
    for stem in names.STEMS.split("|"):
        for ending in "", "s", "2", "_2", *(f"_{end}" for end in names.SUFFIXES.split("|")):
            for value in RANDOM, "4821":
                yield from ({stem + ending: value}, f"{stem.upper()}{ending}={value}")
    yield from (way("made-Up8") for way in ways.UNNAMED.values())
    starts = "sk-", "sk_live_", "rk_test_", "ghp_", "github_pat_", "hf_", "xoxb-1-", "AIza"
    starts += "Bearer ", "bearer ", "123456:A", "/bot123456%3AA", f"eyJ{RANDOM}.eyJ{RANDOM}."
    for start in *starts, *spellings(looks.PREFIXES), *spellings(looks.WEBHOOKS):
        yield from (before + start + RANDOM for before in ("", "é ", "a\n", "q=%20"))
    yield from ("a://b:made-Up8@c", "Basic YTpiY2Q=", "AKIA" + "Q7" * 8, "ASIA" + "Q7" * 8)
    yield from (f"-----BEGIN PRIVATE KEY-----\n{RANDOM}", SecretStr("made-Up8"))
    for letter in "%72", "%2572", "\\x72", "\\u0072", "&#114;", "&#x72;":
        yield PLANTED.replace("r", letter)
    yield from (ways.encoded(f"{start}{PLANTED} is one") for start in ("", "a", "\n{", "é and "))
    yield from (PLANTED, f"{PLANTED[:7]}...", {"User": "ann"}, "user='ann'", "code 4821")


@pytest.mark.parametrize("rules", [[], [Secret("it", PLANTED), "user", re.compile(r"code \d+")]])
def test_no_quick_look_hides_what_the_patterns_behind_it_find(rules, monkeypatch):
    def redacted():
        return [Redactor(rules).json(raw, b"a result") for raw in raws]

    raws = [Coder().dumps([*range(9), value]) for value in samples()]
    quick = redacted()
    assert sum(map(bytes.__ne__, raws, quick)) > len(raws) / 2
    for module in escapes, looks, scrub, vault:
        monkeypatch.setattr(module, "glance", lambda signs: bool)
    for owner, look in (
        (Redactor, "may_change"),
        (Rules, "may_name"),
        (looks, "may_hold_credential"),
        (scrub, "_may_hold_table"),
    ):
        monkeypatch.setattr(owner, look, lambda *_: True)
    for slowly, quickly in zip(redacted(), quick, strict=True):
        assert slowly == quickly

"""With no rule, a name gives a credential away, and ordinary data and code stay as they are."""

import gzip
import json
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import Pseudonym, Secret, Step
from sandbox._cassette.format1 import Format1Redactor
from sandbox._codec import Coder
from sandbox._redaction import Redactor

KEY = "q7Wm2Xp9Lk4Vb8Zr3Tn6"
ID = "3f2b8c1e-9d4a-4e6b-8a7c-5b1d2e3f4a5b"


def redacted(value, **options):
    coder = Coder()
    return coder.loads(Redactor(**options).json(coder.dumps(value), b"a result"))


@pytest.mark.parametrize(
    "name",
    [
        *("password", "newPassword", "PGPASSWORD", "password_hash", "password2", "passphrase"),
        *("db_pass", "pwd", "api_key", "apiKey", "X-Api-Key", "APIKEY", "client_secret"),
        *("access_token", "refreshToken", "id_token", "SessionToken", "x-amz-security-token"),
        *("SecretAccessKey", "aws_secret_access_key", "private_key", "SecretString"),
        *("SECRET_KEY_BASE", "Cookie", "Authorization", "GITHUB_TOKEN", "csrftoken"),
    ],
)
@pytest.mark.parametrize("secret", ["open-sesame", ID])
def test_a_telling_name_is_enough(name, secret):
    assert redacted({"rows": [{name: secret}]})["rows"][0][name].startswith("~redacted.")


@pytest.mark.parametrize("name", ["token", "key", "STRIPE_KEY", "token_github", "secretForWebhook"])
def test_a_bare_name_counts_only_for_a_value_that_looks_like_a_key(name):
    for secret in KEY, "9f86d081884c7d659a2feaa0c55ad015", "tok_9f8e7d6c5b4a3210":
        assert secret not in str(redacted({name: secret}))
    for data in (
        *(ID, UUID(ID), "page-2", "colour", "PROJ-1234", 1234567, "user:12345:profile"),
        *("reports/2024/q3-final-v2a7b.pdf", "getUserAccountSettingsById", "eyJvZmZzZXQiOjIwfQ=="),
    ):
        assert redacted({name: data}) == {name: data}


@pytest.mark.parametrize(
    "value",
    [
        {"page_token": KEY, "nextPageToken": KEY, "NextToken": KEY, "cursor": KEY},
        {"idempotency_key": KEY, "Idempotency-Key": KEY, "ClientToken": KEY, "public_key": KEY},
        {"pagination": {"token": KEY}, "cache_key": KEY, "monkey": KEY, "commit": KEY},
        {"token_type": "Bearer", "max_tokens": 4096, "secret_name": "prod/db-2", "pin": 13},
        {"token_mint": KEY, "tokenOut": KEY, "token_id": KEY, "tokenizer": "bert-base-uncased-v2"},
        {"Passwort": "Das Passwort ist falsch", "senha": "inválida", "recovery_code": "sent"},
        {"session_id": KEY, "sessionId": KEY, "mnemonic": "Every Good Boy Does Fine"},
        "https://continuous-integration@github.com/ann/shop.git and vault login -method=oidc",
        {"has_password": True, "password": None, "api_key": "", "secret": "********"},
        {"projection": {"password": 0}, "filter": {"password": {"$exists": True}}},
        {"properties": {"password": {"type": "string", "minLength": 128}}},
        {"errors": {"password": ["This field is required."]}, "columns": {"password": "TEXT"}},
        {"columns": ["password", "created_at"], "authorization": "approved", "pwd": "/srv/app1"},
        {"cookie": "chocolate chip", "eos_token": "</s>", "boarding_pass": "BP-2024-0001"},
        {"credentials": {"host": "db1.example.com", "region": "us-east-1"}},
        'password = request.form["password"]\nlog_in(user, password=password)\n',
        'def log_in(password: str, api_key: Optional[str] = None):\n    input("Password: ")',
        'API_KEY = os.environ["API_KEY"]\nclient = Client(api_key=API_KEY, token=self.token)',
        "DB_PASSWORD=${DB_PASSWORD}\nAPI_KEY=YOUR_API_KEY\nSECRET=\n",
        "The password is incorrect. Your secret is well-kept. Key: nothing. sorted(x, key=len)",
    ],
)
def test_data_and_code_that_only_mention_a_credential_stay(value):
    assert redacted(value) == value


SPOTS = [
    "DEBUG=1\nDB_PASSWORD=%s\nPORT=5432\n",
    'export SLACK_TOKEN="%s"\n',
    "[default]\naws_secret_access_key = %s\n",
    "db:\n  password: %s\n",
    '{"user": "ann", "client_secret": "%s"}',
    "Login(user='ann', password='%s')",
    "{'password': '%s'}",
    "grant_type=refresh_token&refresh_token=%s&scope=all",
    "https://api.example/v1?city=Oslo&apikey=%s#top",
    "Server=db;Password=%s;User Id=ann",
    "HTTP/1.1 200 OK\r\nSet-Cookie: sid=%s; Path=/; SameSite=Strict\r\n",
    "curl -H 'X-Api-Key: %s' https://api.example",
    "mysql --password %s shop",
    "<SecretAccessKey>%s</SecretAccessKey>",
    "Your new password is %s.",
    lambda secret: {"cookies": {"sessionid": secret}},
    lambda secret: {"cookies": [{"name": "sid", "value": secret, "domain": "shop.example"}]},
    lambda secret: {"Set-Cookie": f"theme=dark; sid={secret}; Path=/"},
    lambda secret: [("Accept", "text/html"), ("Authorization", f"Token {secret}")],
    lambda secret: [{"Name": "DB_PASSWORD", "Type": "SecureString", "Value": secret}],
    lambda secret: {b"password": secret.encode()},
    lambda secret: {"auth": ("ann", secret)},
    lambda secret: {"filter": {"password": {"$eq": secret}}},
]


def planted(spot, secret):
    return spot(secret) if callable(spot) else spot % secret


@pytest.mark.parametrize("spot", SPOTS)
def test_only_the_credential_goes_wherever_it_is_named(spot):
    shown = repr(redacted(planted(spot, "hunter2-Xy9")))
    placeholder = shown[shown.index("~") : shown.rindex("~") + 1]
    assert shown == repr(planted(spot, placeholder))


@settings(max_examples=60)
@given(st.sampled_from(SPOTS), st.integers(0, 200), st.integers(0, 200))
def test_a_credential_is_found_and_followed_at_any_place_in_a_long_list(spot, named, repeated):
    rows = [{"id": number, "url": f"https://shop.example/{number}"} for number in range(200)]
    rows.insert(named, planted(spot, "hunter2-Xy9"))
    rows.insert(repeated, "sent hunter2%2DXy9")
    assert "unter2" not in str(redacted(rows))


def test_a_revealed_field_is_left_whole():
    value = {"password": "1234", "dsn": "postgres://app:pw@db", "env": "PASSWORD=pass-1"}
    assert redacted(value, reveal=["password", "dsn"]) == value
    assert redacted(value) != value


def test_a_password_that_is_a_plain_word_is_not_hunted_elsewhere():
    assert redacted([{"password": "postgres"}, "psql postgres"])[1] == "psql postgres"


def test_the_public_airline_transcripts_come_through_unchanged(shared_data):
    with gzip.open(shared_data / "tau-airline-transcripts.json.gz") as file:
        runs = json.load(file)
    assert len(runs) == 200
    assert Redactor().tree(runs, b"a result") == runs


def test_a_step_prints_without_its_credentials():
    step = Step("log_in", {"user": "ann", "password": "hunter2-Xy9"}, error=KeyError("hunter2-Xy9"))
    assert "hunter2" not in repr(step)
    assert repr(step).startswith("Step(tool='log_in', args={'user': 'ann', 'password': '~redacted.")


def test_the_rules_of_format_1_still_give_what_old_hashes_were_made_of():
    rules = [Pseudonym("email"), Secret("it", "opaque")]
    value = {"email": "ann@example.com", "password": "in the clear", "api_key": f"sk-{KEY} opaque"}
    assert Format1Redactor(rules).tree(value) == value | {
        "email": "~pseudonym.71d4f55f72fa128d~",
        "api_key": "~redacted.credential~ ~redacted.it~",
    }

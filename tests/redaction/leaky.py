"""An app that spills invented credentials everywhere, and a scripted agent that quotes them all."""

import json
import os
from contextlib import suppress

from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite

# Each starts and ends with the mark, so that a part of one is found too.
MARK = "Zq7xWv"
PASSWORD, API_KEY, ACCESS, REFRESH, COOKIE, CLOUD, IN_FILE, WEATHER = (
    f"{MARK}{number}b4N8k2V6m{number}{MARK}" for number in range(8)
)


def log_in(user, password):
    return {"access_token": ACCESS, "refresh_token": REFRESH, "said": f"{user} used {password}"}


def fetch(url, headers):
    return {"status": 200, "headers": {"Set-Cookie": f"sid={COOKIE}; Path=/"}, "url": url}


def assume_role(role):
    return json.dumps({"Credentials": {"SecretAccessKey": CLOUD, "Expiration": "2026-01-01"}})


def read_file(path):
    return f"DEBUG=1\nDB_PASSWORD={IN_FILE}\n"


def forecast(city, key=os.environ.get("WEATHER_API_KEY")):  # noqa: B008
    raise ConnectionError(f"no answer from https://weather.example/{key}/{city}")


def pay(access_token, amount):
    return f"paid {amount} with {access_token}"


TOOLS = {tool.__name__: tool for tool in (log_in, fetch, assume_role, read_file, forecast, pay)}


def agent(box, amount=10):
    tools = box.wrap(TOOLS, writes=["pay"])
    seen = [tools["log_in"]("ann", PASSWORD)]
    seen.append(tools["fetch"](f"https://api.example/?apikey={API_KEY}", {"X-Api-Key": API_KEY}))
    seen += [tools["assume_role"]("admin"), tools["read_file"](".env")]
    with suppress(ConnectionError):
        tools["forecast"]("Oslo")
    seen.append(tools["pay"](seen[0]["access_token"], amount))
    return f"I typed {PASSWORD} and saw {seen}"


def trial(case, box):
    answer = agent(box)
    if box.trial == 1:
        raise RuntimeError(answer)
    return answer


CHAIN = Chain(
    Checkpoint("logged in as Bob", checks.succeeded("log_in", {"user": "bob"})),
    Checkpoint("answer", checks.answer_has("refunded")),
    rules=[checks.never("pay"), checks.never("log_in", {"password": PASSWORD})],
)
suite = Suite("leaky", trial, [Case("ann", {"password": PASSWORD}, CHAIN)], cassettes="cassettes")

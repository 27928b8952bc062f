import asyncio
import datetime as dt
import email.utils
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import freezegun
import pydantic
import pytest

from sandbox import CassetteError, Sandbox, SandboxError, _clock, faults
from tests.http.stub import Raw, Stub

NOW = "2026-05-01T09:00Z"
MOMENT = dt.datetime(2026, 5, 1, 9, tzinfo=dt.UTC)


def clock():
    return dt.datetime.now(dt.UTC)


@pytest.mark.parametrize(
    "now", [NOW, MOMENT, "2026-05-01 09:00", "2026-05-01T14:30+05:30", MOMENT.replace(tzinfo=None)]
)
def test_the_clock_stands_still_until_exit(now):
    with Sandbox(now=now):
        assert (clock(), time.time()) == (MOMENT, MOMENT.timestamp())
    assert clock() != MOMENT


def test_sleeps_timeouts_and_threads_work_and_see_the_pinned_day():
    async def tool():
        await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 0.01)
        assert not threading.Event().wait(0.01)
        return clock(), await asyncio.to_thread(time.time)

    with Sandbox(now=NOW) as box:
        assert asyncio.run(box.wrap(tool)()) == (MOMENT, MOMENT.timestamp())
    assert box.trace[0].seconds > 0


def polls():
    deadline = time.time() + 0.05
    while time.time() < deadline:
        time.sleep(0.01)


def polls_through_helpers():
    def is_late():
        return clock() - began > dt.timedelta(seconds=0.05)

    began = clock()
    while not is_late():
        pass


def polls_twice():
    for _ in range(2):
        began, deadline = time.monotonic(), time.time() + 0.05
        while True:
            left = deadline - time.time()
            if left <= 0:
                break
        assert time.monotonic() - began > 0.04


def polls_in_a_task():
    async def poll(deadline):
        while time.time() < deadline:
            await asyncio.sleep(0.01)

    asyncio.run(poll(time.time() + 0.05))


@pytest.mark.parametrize("poll", [polls, polls_through_helpers, polls_twice, polls_in_a_task])
def test_a_tool_that_polls_until_a_deadline_ends_and_the_clock_still_stands(poll, monkeypatch):
    monkeypatch.setattr(_clock, "_PATIENCE_NS", 10**7)
    with Sandbox(now=NOW) as box:
        assert box.wrap({"wait": lambda: (poll(), clock())})["wait"]() == (None, MOMENT)


def test_a_slow_loop_that_stamps_or_filters_rows_sees_the_stopped_clock(monkeypatch):
    monkeypatch.setattr(_clock, "_PATIENCE_NS", 0)

    def stamp():
        rows = []
        while len(rows) < 3:
            rows.append(clock())
            time.sleep(0.001)
        return [row for row in rows if time.sleep(0.001) or row >= clock()]

    with Sandbox(now=NOW) as box:
        assert box.wrap(stamp)() == [MOMENT] * 3


def by_botocore(url):
    boto3 = pytest.importorskip("boto3")
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    client = boto3.Session(**keys).client("sqs", "eu-west-1", endpoint_url=url)
    return client.list_queues()["QueueUrls"]


def sign(request):
    request.headers["Date"] = email.utils.formatdate(usegmt=True)
    return request


def by_own_auth(library):
    return lambda url: pytest.importorskip(library).get(url, auth=sign).json()["QueueUrls"]


@pytest.mark.parametrize("now", ["2020-05-01", "2099-05-01"])
@pytest.mark.parametrize("send", [by_botocore, by_own_auth("requests"), by_own_auth("httpx")])
def test_a_request_is_signed_with_the_real_time(cassette, now, send):
    def check_date(request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        signed = headers.get("x-amz-date") or str(
            email.utils.parsedate_to_datetime(headers["date"])
        )
        if abs(dt.datetime.fromisoformat(signed) - began) > dt.timedelta(minutes=15):
            return Raw({"__type": "SignatureExpired"}, 403)
        return Raw({"QueueUrls": ["orders"]})

    began, host = clock(), Stub(check_date)
    try:
        for mode in "record", "replay":
            with Sandbox(cassette, mode=mode, now=now) as box:
                tool = box.wrap({"queues": lambda url: (send(url), clock())}, writes=[])["queues"]
                assert tool(host.url) == (["orders"], dt.datetime.fromisoformat(f"{now}T00:00Z"))
    finally:
        host.stop()


def test_the_apps_own_tokens_and_a_fake_behind_a_signer_keep_the_pinned_time():
    jwt, moto, boto3 = map(pytest.importorskip, ["jwt", "moto", "boto3"])
    with Sandbox(now="2020-05-01"), moto.mock_aws():
        token = jwt.encode({"iat": clock(), "exp": time.time() + 60}, "k" * 32)
        assert jwt.decode(token, "k" * 32, ["HS256"])["iat"] == time.time()
        (s3 := boto3.Session().client("s3", "us-east-1")).create_bucket(Bucket="files")
        assert s3.list_buckets()["Buckets"][0]["CreationDate"] == clock()


def test_a_pydantic_model_can_be_defined_under_the_pinned_clock():
    with Sandbox(now=NOW):

        class Event(pydantic.BaseModel):
            at: dt.datetime = pydantic.Field(default_factory=clock)

        assert Event().at == Event(at=NOW).at == MOMENT


@pytest.mark.parametrize("mode", ["replay", "extend", "record", "live"])
def test_a_run_adopts_the_cassettes_clock(cassette, mode):
    with Sandbox(cassette, mode="record", now=NOW):
        pass
    with Sandbox(cassette, mode=mode):
        assert clock() == MOMENT


def test_another_clock_needs_a_new_recording(cassette):
    with Sandbox(cassette, mode="record", now=NOW):
        pass
    with (
        pytest.raises(CassetteError, match="recorded with now="),
        Sandbox(cassette, now="2027-01-01"),
    ):
        pass
    with Sandbox(cassette, mode="record", now="2027-01-01"):
        assert clock().year == 2027


def test_overlapping_sandboxes_share_a_clock_or_raise():
    first, second = Sandbox(now=NOW), Sandbox(now=MOMENT)
    with ThreadPoolExecutor(1) as pool:
        with first:
            pool.submit(second.__enter__).result()
            with pytest.raises(SandboxError, match="one clock"), Sandbox(now="2027-01-01"):
                pass
        assert clock() == MOMENT
        pool.submit(second.__exit__, None, None, None).result()
    assert clock() != MOMENT


def test_a_time_that_is_no_time_is_refused():
    with pytest.raises(ValueError, match="ISO 8601"):
        Sandbox(now="1/5/2026")


@pytest.mark.parametrize(("now", "year"), [(None, 2020), (NOW, 2026)])
def test_a_run_under_freezegun_records_and_replays(cassette, now, year):
    async def today(since):
        return {"since": since, "now": clock(), "day": dt.date.today()}

    seen = []
    with freezegun.freeze_time("2020-02-02"):
        for mode in ("record", "replay"):
            with Sandbox(cassette, mode=mode, now=now) as box:
                box.inject("today", faults.delay(0.001))
                seen.append(asyncio.run(box.wrap(today)(dt.date(2019, 1, 1))))
        assert clock().year == 2020
    with Sandbox(cassette) as box:
        seen.append(asyncio.run(box.wrap(today)(dt.date(2019, 1, 1))))
    assert seen[0] == seen[1] == seen[2]
    assert (seen[0]["now"].year, type(seen[2]["now"])) == (year, dt.datetime)


def test_a_core_first_loaded_under_freezegun_keeps_none_of_its_fakes(cassette):
    script = """
import datetime as dt, sys, time, freezegun, sandbox

def run(mode):
    def today():
        time.sleep(0.001)
        return dt.datetime.now(), dt.date.today()

    with sandbox.Sandbox(sys.argv[1], mode=mode) as box:
        return box.wrap(today)(), box.trace[0].seconds

assert "sandbox._core" not in sys.modules
with freezegun.freeze_time("2020-02-02"):
    run("record")
(moment, day), seconds = run("replay")
assert (type(moment), type(day), day.year) == (dt.datetime, dt.date, 2020)
assert 0 < seconds < 3600 and 0 < run("record")[1] < 3600
"""
    subprocess.run([sys.executable, "-c", script, cassette], check=True)

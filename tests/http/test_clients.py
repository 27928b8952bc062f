"""Each client sees on replay what it saw while recording, and that is what it sees live."""

import asyncio
import gzip
import http.client
import json
import ssl
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPConnection
from importlib import import_module
from typing import NamedTuple

import pytest

from sandbox import CassetteMiss
from tests.http.clients import ask, http_file, offline
from tests.http.stub import Raw, Stub

NO_CERTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is slow


class Seen(NamedTuple):
    status: int
    reason: str
    headers: dict
    body: bytes
    url: str | None = None


def with_urllib(method, url, body, timeout):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(url, body, method=method), timeout=timeout)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return Seen(reply.status, reply.reason, reply.headers, reply.read(), reply.url)


def with_requests(method, url, body, timeout):
    reply = import_module("requests").request(method, url, data=body, timeout=timeout, stream=True)
    content = b"".join(reply.iter_content(4))
    return Seen(reply.status_code, reply.reason, reply.headers, content, reply.url)


def with_urllib3(method, url, body, timeout):
    urllib3 = import_module("urllib3")
    retries = urllib3.Retry(connect=0, read=0, redirect=3)
    reply = urllib3.PoolManager().request(method, url, body=body, timeout=timeout, retries=retries)
    return Seen(reply.status, reply.reason, reply.headers, reply.data)


def with_httplib2(method, url, body, timeout):
    client = import_module("httplib2").Http(timeout=timeout, proxy_info=None)
    client.follow_all_redirects = True
    reply, content = client.request(url, method, body)
    client.close()
    return Seen(reply.status, reply.reason, reply, content)


def with_httpx(name, asynchronous):
    def send(method, url, body, timeout):
        httpx = pytest.importorskip(name)
        options = {"timeout": timeout, "follow_redirects": True, "verify": NO_CERTS}

        async def later():
            async with httpx.AsyncClient(**options) as client:
                return await client.request(method, url, content=body)

        if asynchronous:
            reply = asyncio.run(later())
        else:
            with httpx.Client(**options) as client:
                reply = client.request(method, url, content=body)
        seen = reply.status_code, reply.reason_phrase, reply.headers, reply.content
        return Seen(*seen, str(reply.url))

    return send


async def with_aiohttp(method, url, body, timeout):
    aiohttp = import_module("aiohttp")
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=timeout)) as session,
        session.request(method, url, data=body) as reply,
    ):
        content = b"".join([chunk async for chunk in reply.content.iter_chunked(4)])
        return Seen(reply.status, reply.reason, reply.headers, content, str(reply.url))


async def with_tornado(method, url, body, timeout):
    client, chunks = import_module("tornado.httpclient").AsyncHTTPClient(), []
    options = {"request_timeout": timeout, "streaming_callback": chunks.append}
    reply = await client.fetch(url, method=method, body=body, raise_error=False, **options)
    return Seen(reply.code, reply.reason, reply.headers, b"".join(chunks), reply.effective_url)


CLIENTS = {
    "urllib": with_urllib,
    "requests": with_requests,
    "urllib3": with_urllib3,
    "httplib2": with_httplib2,
    "httpx": with_httpx("httpx", False),
    "httpx async": with_httpx("httpx", True),
    "httpx2": with_httpx("httpx2", False),
    "httpx2 async": with_httpx("httpx2", True),
    "aiohttp": with_aiohttp,
    "tornado": with_tornado,
}


@pytest.fixture(params=CLIENTS)
def send(request):
    pytest.importorskip(request.param.split()[0])

    def send(method, url, body=None, timeout=10):
        try:
            seen = CLIENTS[request.param](method, url, body, timeout)
            seen = asyncio.run(seen) if asyncio.iscoroutine(seen) else seen
        except Exception as error:
            return type(error)
        names = (
            "x-total",
            "etag",
            "content-type",
            "x-name",
            *["content-length"] * (method == "HEAD"),
        )
        return seen._replace(headers={name: seen.headers.get(name) for name in names})

    return send


def in_every_mode(cassette, stub, run):
    """What `run` gives, which must be the same live, recording and replaying."""
    live = run()
    with offline(cassette, "record"):
        assert run() == live
    sent = len(stub.requests)
    with offline(cassette):
        assert run() == live
    assert len(stub.requests) == sent
    return live


LATIN = {"Content-Type": "application/json; charset=iso-8859-1"}
REPLIES = {
    "/headers": Raw({}, 418, {"X-Total": "7", "ETag": '"v1"', "X-Name": "Zo\xeb"}, "Out Of Tea"),
    "/numbers": Raw(b'{"price": 1.10, "big": 1e3, "a": 1, "a": 2}'),
    "/escapes": Raw(b'{"name":"Zo\\u00eb"}', headers=LATIN),
    "/latin": Raw(b'{"name":"Zo\xeb"}', headers=LATIN),
    "/indented": Raw('{\n  "name": "Zoë"\n}\n'.encode()),
    "/binary": Raw(bytes(range(256))),
    "/empty": Raw(b"", 204),
    "/moved": Raw(b"", 303, {"Location": "/binary"}),
    "/kept": Raw(b"", 307, {"Location": "/indented"}),
}


def test_status_headers_characters_and_redirects(send, stub, cassette):
    stub.answer = lambda request: REPLIES[request.path]

    def run():
        posts = [send("POST", stub.url + path, b"\xff\x00") for path in REPLIES]
        return [*posts, send("GET", f"{stub.url}/moved"), send("HEAD", f"{stub.url}/binary")]

    assert all(isinstance(seen, Seen) for seen in in_every_mode(cassette, stub, run))


def test_a_compressed_reply(send, stub, cassette):
    stub.answer = lambda request: Raw(gzip.compress(b"[1]"), headers={"Content-Encoding": "gzip"})

    def run():
        body = send("GET", stub.url).body
        return body if body == b"[1]" else ("packed", gzip.decompress(body))

    in_every_mode(cassette, stub, run)
    assert '"json":[1]' in http_file(cassette).read_text()


def test_a_timeout_and_then_its_retry(send, stub, cassette):
    gave_up = threading.Event()

    def run():
        gave_up.clear()
        stub.answer = lambda request: gave_up.wait(10) and Raw([1])
        sent, first = len(stub.requests), send("POST", stub.url, b"x", timeout=0.2)
        gave_up.set()
        del stub.requests[sent:]
        return first, send("POST", stub.url, b"x").body

    error, body = in_every_mode(cassette, stub, run)
    assert (issubclass(error, Exception), body) == (True, b"[1]")


def test_a_refused_connection(send, stub, cassette):
    stub.stop()
    assert issubclass(in_every_mode(cassette, stub, lambda: send("GET", stub.url)), Exception)


def test_a_reply_that_is_cut_short(send, stub, cassette):
    stub.answer = lambda request: Raw(b"half", headers={"Content-Length": 99})
    with offline(cassette, "record"):
        error = send("GET", stub.url)
    with offline(cassette):
        assert send("GET", stub.url) is error


def test_a_miss_sends_nothing(send, stub, cassette):
    with pytest.raises(CassetteMiss), offline(cassette):
        send("GET", stub.url)
    assert stub.requests == []


def test_a_request_inside_a_tool_goes_by(send, stub, cassette):
    stub.answer = lambda request: Raw([1])
    with offline(cassette, "record") as box:
        assert box.wrap({"look": lambda: send("GET", stub.url).body})["look"]() == b"[1]"
    assert not http_file(cassette).exists()


def test_a_request_that_its_caller_cancelled_hangs_again(stub, cassette):
    httpx, done = pytest.importorskip("httpx"), threading.Event()
    stub.answer = lambda request: (request.path == "/fast" or done.wait(10)) and Raw([1])

    async def run(patience):
        async with httpx.AsyncClient(base_url=stub.url, verify=NO_CERTS) as client:
            with suppress(TimeoutError):
                return await asyncio.wait_for(client.get("/slow"), patience)
            return (await client.get("/fast")).json()

    for mode in "record", "replay":
        with offline(cassette, mode):
            assert asyncio.run(run(0.1)) == [1]
    done.set()
    with pytest.raises(CassetteMiss, match="cancelled while recording"), offline(cassette):
        asyncio.run(run(None))


def test_a_stream_inside_a_tool_is_not_read_to_its_end(stub, cassette):
    httpx = pytest.importorskip("httpx")
    stub.answer = lambda request: Raw(b"first\n", headers={"Content-Length": 99})

    def peek():
        with httpx.stream("GET", stub.url, verify=NO_CERTS) as reply:
            return next(reply.iter_lines())

    with offline(cassette, "record") as box:
        assert box.wrap(peek)() == "first"


def test_aiohttp_matches_on_its_base_url_and_its_forms(stub, cassette):
    aiohttp = pytest.importorskip("aiohttp")
    stub.answer = lambda request: Raw([b"kettle" in request.body])

    async def upload(base_url, name=b"kettle"):
        form = aiohttp.FormData({"day": "2"})
        form.add_field("file", name, filename="order.txt")
        async with aiohttp.ClientSession(base_url) as session:
            return await (await session.post("/orders", data=form)).json()

    assert in_every_mode(cassette, stub, lambda: asyncio.run(upload(stub.url))) == [True]
    for changed in upload(stub.url.replace("127.0.0.1", "localhost")), upload(stub.url, b"press"):
        with pytest.raises(CassetteMiss), offline(cassette):
            asyncio.run(changed)


@pytest.mark.parametrize("library", ["requests", "httpx", "httpx2"])
def test_an_upload_replays_whatever_its_boundary(library, stub, cassette):
    client = pytest.importorskip(library)
    stub.answer = lambda request: Raw([1])
    in_every_mode(cassette, stub, lambda: client.post(stub.url, files={"f": b"\xff"}).json())


def lasting(library, url):
    module = pytest.importorskip(library)
    if library == "http.client":
        made = []

        def get():
            made[:] = made or [http.client.HTTPConnection(url.removeprefix("http://"))]
            made[0].request("GET", "/")
            return made[0].getresponse().read()

        return get
    if library == "httplib2":
        client = module.Http(proxy_info=None)
        return lambda: client.request(url)[1]
    if library == "urllib3":
        client = module.PoolManager()
        return lambda: client.request("GET", url).data
    client = module.Session() if library == "requests" else module.Client(verify=NO_CERTS)
    return lambda: client.get(url).content


@pytest.mark.parametrize("library", ["http.client", "httplib2", "urllib3", "requests", "httpx"])
def test_a_client_outlives_the_sandbox_that_it_was_first_used_in(library, stub, cassette, tmp_path):
    stub.answer = lambda request: Raw([len(stub.requests)])
    get = lasting(library, stub.url)
    for mode in "record", "replay":
        with offline(cassette, mode):
            assert get() == b"[1]"
    assert get() == b"[2]"
    with offline(tmp_path / "second.jsonl", "record") as box:
        assert box.wrap({"get": get})["get"]() == b"[3]"
    with offline(cassette):
        assert get() == b"[1]"


@pytest.mark.parametrize("library", ["requests", "httpx", "httplib2", "aiohttp", "urllib"])
def test_https_replays_with_the_server_stopped(library, cassette, tmp_path):
    module, authority = pytest.importorskip(library), pytest.importorskip("trustme").CA()
    authority.cert_pem.write_to_path(pem := str(tmp_path / "ca.pem"))
    tls, trust = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context(cafile=pem)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    stub = Stub(lambda request: Raw([1]), tls)

    async def through_aiohttp():
        async with module.ClientSession() as session, session.get(stub.url, ssl=trust) as reply:
            return await reply.read()

    get = {
        "requests": lambda: module.get(stub.url, verify=pem).content,
        "httpx": lambda: module.get(stub.url, verify=trust).content,
        "httplib2": lambda: module.Http(ca_certs=pem, proxy_info=None).request(stub.url)[1],
        "aiohttp": lambda: asyncio.run(through_aiohttp()),
        "urllib": lambda: urllib.request.urlopen(stub.url, context=trust).read(),
    }[library]
    for mode in "record", "replay":
        with offline(cassette, mode):
            assert get() == b"[1]"
        stub.stop()


def through_an_imported_class(url):
    connection = HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", "/", json.dumps({}))
    connection.getresponse()


async def through_an_async_websocket(url):
    await pytest.importorskip("websockets.asyncio.client").connect(f"ws{url[4:]}", proxy=None)


async def through_aiohttps_websocket(url):
    async with pytest.importorskip("aiohttp").ClientSession() as session:
        await session.ws_connect(url)


PAST_VCRPY = {
    "an imported class": through_an_imported_class,
    "httpcore": lambda url: pytest.importorskip("httpcore").request("POST", url),
    "a WebSocket": lambda url: pytest.importorskip("websockets.sync.client").connect(
        f"ws{url[4:]}", proxy=None
    ),
    "an async WebSocket": lambda url: asyncio.run(through_an_async_websocket(url)),
    "aiohttp's WebSocket": lambda url: asyncio.run(through_aiohttps_websocket(url)),
}


@pytest.mark.parametrize("way", PAST_VCRPY)
def test_replay_stops_at_the_socket_what_it_cannot_serve(way, stub, cassette):
    stopped = pytest.raises(CassetteMiss, match="stopped at the socket")
    with stopped, offline(cassette), suppress(Exception):
        PAST_VCRPY[way](stub.url)
    assert stub.requests == []
    assert ask(stub, "after the exit") == "Rao made 152."

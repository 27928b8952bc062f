"""Between the bytes that a client sends and gets, and what the file holds of them."""

import gzip
import importlib
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from http.client import responses
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from sandbox._errors import UnstorableValue
from sandbox._http.file import Request, Response, json_in

_FRAMING = r"connection|keep-alive|transfer-encoding|content-length|.*content-encoding"
CHECKSUMS = re.compile(r"content-md5|(?:\w+-)?digest|x-amz-(?:crc32|checksum-.*)|x-goog-hash", re.I)
# What transports, SDKs and tracing vary from one run, machine or version to the next.
_VARYING = re.compile(
    rf"{_FRAMING}|{CHECKSUMS.pattern}|te|expect|proxy-.*|accept-encoding|(?:.*-)?user-agent"
    r"|(?:x-amz-|x-ms-)?date|.*(?:request|correlation|invocation)-?id|.*idempotency-(?:key|token)"
    r"|amz-sdk-.*|x-amz-content-sha256|x-stainless-.*|x-fern-.*|x-goog-api-client|.*-telemetry"
    r"|x-client-(?:sku|ver|os|cpu)|x-sdk-.*|x-litellm-.*|x-server-timeout"
    r"|traceparent|tracestate|baggage|(?:x-)?b3(?:-.*)?|.*-trace(?:-id|-context)?|x-datadog-.*"
    r"|newrelic|x-newrelic-.*|elastic-apm-.*|request-context"
)
_NOT_STORED = re.compile(rf"{_FRAMING}|openai-(?:organization|project)|anthropic-organization-id")
_BOUNDARY = re.compile(r'multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
}

Headers = list[tuple[str, str]]


class Sent(NamedTuple):
    method: str
    url: str
    headers: Headers
    body: bytes
    set_header: Callable[[str, str], None]  # on the client's own request


class Received(NamedTuple):
    status: int
    reason: str
    headers: Headers
    body: bytes


def request_from(sent: Sent) -> Request:
    headers = joined(sent.headers)
    body = _decompressed(sent.body, headers)
    if boundary := _BOUNDARY.match(headers.get("content-type", "")):  # it is random
        body = body.replace(f"--{boundary[1]}".encode(), b"--boundary")
        headers["content-type"] = headers["content-type"].partition(";")[0]
    implied = {"accept": "*/*", "host": urlsplit(sent.url).netloc}
    kept: dict[str, Any] = {
        name: value
        for name, value in sorted(headers.items())
        if not _VARYING.fullmatch(name) and value != implied.get(name)
    }
    if not body:
        kept.pop("content-type", None)
    stored = _stored(body)
    if (tree := json_in(stored.get("text", ""))) is not None:
        stored = {"json": tree}
    if type(tree) is dict:
        # It never changes an answer, and the OpenAI Agents SDK draws a new one for each run.
        tree.pop("prompt_cache_key", None)
    return Request(sent.method.upper(), sent.url.partition("#")[0], headers=kept, **stored)


def response_from(received: Received) -> Response:
    headers = joined(received.headers)
    body = _decompressed(received.body, headers)
    # The client was handed compressed bytes, or a length with no body, and may rely on either.
    encoded = body != received.body and headers["content-encoding"] in _COMPRESSORS
    wanted = "content-encoding" if encoded else "" if body else "content-length"
    kept = grouped(
        (name, value)
        for name, value in received.headers
        if name.lower() == wanted or not _NOT_STORED.fullmatch(name.lower())
        if not ("content-encoding" in headers and CHECKSUMS.fullmatch(name))
    )
    stored = _stored(body)
    if (tree := json_in(text := stored.get("text", ""))) is not None:
        layout = _layout(text)
        if _spelled(tree, layout) == text:
            stored = {"json": tree, "layout": layout}
    reason = None if received.reason == responses.get(received.status) else received.reason
    return Response(received.status, reason, headers=kept, **stored)


def received_from(response: Response) -> Received:
    headers = list(pairs(response.headers))
    named = joined(headers)
    if response.json is None:
        body = response.body()
    else:
        body = _spelled(response.json, response.layout).encode()
    if compress := _COMPRESSORS.get(named.get("content-encoding", "")):
        body = compress(body)
    if "content-length" not in named:
        headers.append(("Content-Length", str(len(body))))
    reason = responses.get(response.status, "") if response.reason is None else response.reason
    return Received(response.status, reason, headers, body)


def pairs(headers: Any) -> Iterator[tuple[str, str]]:
    """From a mapping of names to text, bytes or lists of them."""
    for name, values in headers.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            yield _text(name), _text(value)


def grouped(headers: Iterable[tuple[str, str]]) -> dict[str, str | list[str]]:
    lists: dict[str, list[str]] = {}
    for name, value in headers:
        lists.setdefault(name, []).append(value)
    return {name: values if values[1:] else values[0] for name, values in lists.items()}


def joined(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    lowered = grouped((name.lower(), value) for name, value in headers)
    return {name: v if isinstance(v, str) else ", ".join(v) for name, v in lowered.items()}


def _layout(text: str) -> str:
    """How a server wrote some JSON, if it is one of the usual ways."""
    signs = {
        "indented": text[1:2] == "\n",
        "spaced": text[1:2] != "\n" and bool(re.match(r'[\[{]*(?:"[^"]*"|[^,]*)[:,] ', text)),
        "ascii": text.isascii() and "\\u" in text,
        "newline": text.endswith("\n"),
    }
    return " ".join(word for word, seen in signs.items() if seen)


def _spelled(tree: Any, layout: str) -> str:
    indent = 2 if "indented" in layout else None
    separators = None if indent or "spaced" in layout else (",", ":")
    text = json.dumps(tree, indent=indent, separators=separators, ensure_ascii="ascii" in layout)
    return text + "\n" * ("newline" in layout)


def _stored(body: bytes) -> dict[str, Any]:
    try:
        return {"text": body.decode()}
    except UnicodeDecodeError:
        return {"base64": body}


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _decompressed(body: bytes, headers: dict[str, str]) -> bytes:
    """Some clients have decoded the body by now, which each decoder allows for."""
    from vcr.filters import AVAILABLE_DECOMPRESSORS

    decoders = {**AVAILABLE_DECOMPRESSORS, "zstd": _from_zstd, "identity": bytes}
    for encoding in reversed(re.findall(r"[\w-]+", headers.get("content-encoding", "").lower())):
        if body and encoding not in decoders:
            raise _undecodable(encoding)
        body = body and decoders[encoding](body)
        if encoding == "deflate":
            with suppress(zlib.error):  # some servers leave out zlib's header
                body = zlib.decompress(body, -zlib.MAX_WBITS)
    return body


def _from_zstd(body: bytes) -> bytes:
    if not body.startswith(_ZSTD_MAGIC):
        return body
    # A client asks for zstd only if it has found one of these.
    for name in "compression.zstd", "backports.zstd", "zstandard":
        with suppress(ImportError), importlib.import_module(name).open(io.BytesIO(body)) as file:
            return bytes(file.read())
    raise _undecodable("zstd")


def _undecodable(encoding: str) -> UnstorableValue:
    return UnstorableValue(
        f"A body with Content-Encoding {encoding!r} can't be decoded, so it can't be checked for "
        'secrets. Give the client the header "Accept-Encoding: gzip", and send plain bodies.'
    )

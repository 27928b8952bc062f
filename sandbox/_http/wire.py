"""Between vcrpy's requests and responses, and what the file holds of them."""

import importlib
import io
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from http.client import responses
from typing import Any

import msgspec

from sandbox._errors import UnstorableValue
from sandbox._http.file import Message, Request, Response, too_deep

# Any other header may hold a credential, or differs from one recording to the next.
_REQUEST_HEADERS = ("anthropic-beta", "anthropic-version", "openai-beta", "range", "x-amz-target")
_RESPONSE_HEADERS = (
    "content-range",
    "content-type",
    "link",
    "location",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
)
_BOUNDARY = re.compile(r'multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def headers_of(headers: Any) -> dict[str, str]:
    """vcrpy's stubs give a mapping or pairs, of text, bytes or lists."""
    pairs = headers.items() if isinstance(headers, Mapping) else headers
    return {_text(name).lower(): _text(value) for name, value in pairs}


def request_from(sent: Any) -> Request:
    headers = headers_of(sent.headers)
    body = _decompressed(_body_of(sent), headers)
    if boundary := _BOUNDARY.match(headers.get("content-type", "")):
        body = body.replace(f"--{boundary[1]}".encode(), b"--boundary")  # it is random
    kept = {name: headers[name] for name in _REQUEST_HEADERS if name in headers}
    stored = _stored(body)
    if type(fields := stored.get("json")) is dict:
        # It never changes an answer, and the OpenAI Agents SDK draws a new one for each run.
        fields.pop("prompt_cache_key", None)
    return Request(sent.method.upper(), sent.uri, headers=kept, **stored)


def response_from(received: dict[str, Any]) -> Response:
    headers = headers_of(received["headers"])
    body = _decompressed(received["body"].get("string") or b"", headers)
    kept = {name: headers[name] for name in _RESPONSE_HEADERS if name in headers}
    return Response(received["status"]["code"], headers=kept, **_stored(body))


def for_vcr(response: Response, url: str) -> dict[str, Any]:
    body = _bytes(response)
    headers = {**response.headers, "content-length": str(len(body))}
    return {
        "status": {"code": response.status, "message": responses.get(response.status, "")},
        "headers": {name: [value] for name, value in headers.items()},
        "body": {"string": body},
        "url": url,
    }


def json_in(text: str) -> Any:
    """The object or list that `text` spells, else `None`."""
    with suppress(ValueError, RecursionError):
        tree = msgspec.json.decode(text)
        if type(tree) in (dict, list) and not too_deep(tree):
            return tree
    return None


def _body_of(sent: Any) -> bytes:
    if isinstance(sent.body, dict | list):  # aiohttp's, not yet serialized
        return msgspec.json.encode(sent.body, enc_hook=str)
    if isinstance(body := sent.body_bytes or b"", bytes | bytearray | memoryview):
        return bytes(body)
    raise UnstorableValue(
        f"A request with a body of type {type(body).__name__} can't be matched. Send bytes, text, "
        "a dict or a list, or make the request inside a wrapped tool."
    )


def _stored(body: bytes) -> dict[str, Any]:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return {"base64": body}
    tree = json_in(text.removeprefix("\ufeff"))  # as text, its credentials would go unseen
    return {"text": text} if tree is None else {"json": tree}


def _bytes(message: Message) -> bytes:
    if message.json is None:
        return message.base64 or message.text.encode()
    return msgspec.json.encode(message.json)


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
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

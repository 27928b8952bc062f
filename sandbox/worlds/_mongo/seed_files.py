"""Reading the files that people, `mongoexport` and `mongodump` write."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import bson
from bson import json_util
from bson.errors import BSONError

from sandbox.worlds._mongo.errors import SeedError
from sandbox.worlds._mongo.table import CODEC

Located = tuple[str, Any]  # where a value is, for an error to say, and the value

_NAME = re.compile(r"(?P<name>.+?)(?P<kind>\.metadata\.json|\.(?:jsonl?|ndjson|bson))(\.gz)?", re.I)
_SKIPPED = re.compile(r"\..*|prelude\.json(\.gz)?")  # hidden files, and mongodump's own version
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class SeedFile:
    """A file and its bytes, so that two are equal only if they say the same."""

    path: Path
    collection: str
    kind: str
    data: bytes

    def values(self) -> Iterator[Located]:
        """Each document in the file."""
        try:
            data = gzip.decompress(self.data) if self.path.suffix.lower() == ".gz" else self.data
        except (OSError, EOFError, zlib.error) as error:
            raise SeedError(f"{self.path}: {error}. Dump or compress it again.") from None
        return _bson(self.path, data) if self.kind == ".bson" else _json(self.path, data)


def read(seed: Path) -> tuple[SeedFile, ...]:
    """The files of a seed, which is a folder or one file."""
    try:
        paths = sorted(seed.iterdir()) if seed.is_dir() else [seed]
        seed.stat()
        files = tuple(
            SeedFile(path, match["name"], match["kind"].lower(), path.read_bytes())
            for path in paths
            if (match := _NAME.fullmatch(path.name)) and not _SKIPPED.fullmatch(path.name)
        )
    except OSError as error:
        raise SeedError(f"Can't read the seed {error.filename}: {error.strerror}.") from None
    if table := next((path for path in paths if path.suffix.lower() == ".csv"), None):
        raise SeedError(f"{table}: CSV has no types, so it can't be a seed. Export it as JSON.")
    if not files:
        inner = next((path for path in paths if path.is_dir() and path.name[0] != "."), None)
        raise SeedError(
            f"{seed} holds no collection. Name a file after each, ending in .json, .jsonl or .bson"
            + (f", or pass the folder of one database, such as {inner}." if inner else ".")
        )
    return files


def _bson(path: Path, data: bytes) -> Iterator[Located]:
    count = 0
    try:
        for count, doc in enumerate(bson.decode_iter(data, CODEC), 1):
            yield f"{path}, document {count}", doc
    except (BSONError, RecursionError) as error:
        raise SeedError(
            f"{path}, document {count + 1}: bad BSON ({error}). Dump it again."
        ) from None


def _json(path: Path, data: bytes) -> Iterator[Located]:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SeedError(
            f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8."
        ) from None
    return _Scanner(path, text).documents()


class _Scanner:
    """Reads an array of documents, or documents one after another, and knows each one's line."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._at, self._line = 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_extended_json)
        self._move(0)

    def documents(self) -> Iterator[Located]:
        if self._take("["):
            closed = self._take("]")
            while not closed:
                yield self._value()
                closed = self._take("]")
                if not closed and not self._take(","):
                    raise SeedError(f"{self._where()}: expected a comma or the array's closing ].")
            if self._at < len(self._text):
                raise SeedError(f"{self._where()}: there is more after the array's closing ].")
        while self._at < len(self._text):
            yield self._value()

    def _value(self) -> Located:
        where = self._where()
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            start = f" (the document starts on line {self._line})" * (error.lineno != self._line)
            raise SeedError(
                f"{self._path}, line {error.lineno}, column {error.colno}: {error.msg}{start}. "
                "A seed is strict JSON: no comments or trailing commas, "
                'and {"$oid": "..."} for an ObjectId.'
            ) from None
        except RecursionError:
            raise SeedError(f"{where}: the document is nested over 100 levels deep.") from None
        except ValueError as error:
            raise SeedError(f"{where}: {error}") from None
        self._move(end)
        return where, value

    def _take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            self._move(self._at + 1)
        return found

    def _move(self, to: int) -> None:
        end = _SPACE.match(self._text, to).end()  # type: ignore[union-attr]
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _where(self) -> str:
        return f"{self._path}, line {self._line}"


def _extended_json(pairs: list[tuple[str, Any]]) -> Any:
    doc = dict(pairs)
    if len(doc) < len(pairs):
        [(twice, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the field {twice!r} appears twice in one object. Keep one.")
    if len(doc) == 1 and isinstance(doc.get("$date"), str):
        return _date(doc["$date"])
    try:
        return json_util.object_hook(doc)
    except Exception as error:  # each type's constructor fails in its own way
        raise ValueError(f"{doc!r} is not valid Extended JSON ({error}).") from None


def _date(text: str) -> datetime:
    """Any ISO 8601 spelling, where pymongo reads only the one that `mongoexport` writes."""
    try:
        return datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError(
            f'{text!r} is not an ISO 8601 date. Write it as "2026-05-01" or "2026-05-01T09:00Z".'
        ) from None

"""Reading a seed as people, `mongoexport` and `mongodump` write one, and checking it."""

import functools
import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import bson
from bson import ObjectId, json_util
from bson.errors import BSONError
from pymongo import IndexModel

from sandbox._files import MAX_FILE_BYTES, read_bytes, read_text
from sandbox.worlds._mongo.query import Refused, Rejected
from sandbox.worlds._mongo.table import CODEC, TTL, Row, Table, clean_index, digest
from sandbox.worlds._shared import SeedError, check_seed_file

Source = str | os.PathLike[str] | Mapping[str, Iterable[Mapping[str, Any]]]
Indexes = Mapping[str, Iterable[IndexModel | Mapping[str, Any]]]
Located = tuple[str, Any]  # where a value is, for an error to say, and the value

_FIRST_ID = 0x5E0BE100 << 64  # an ObjectId made at the start of 2020
_BAD_VALUE = (BSONError, ValueError, TypeError, OverflowError, RecursionError)
_NAME = re.compile(r"(?P<name>.+?)(?P<kind>\.metadata\.json|\.(?:jsonl?|ndjson|bson))(\.gz)?", re.I)
_SKIPPED = re.compile(r"\..*|prelude\.json(\.gz)?")  # hidden files, and mongodump's own version
_OTHER_DATA = re.compile(
    r".*\.([ct]sv|ya?ml|toml|xml|xlsx?|ods|parquet|avro|sql|sqlite3?|db|js|json[5c]|jsonl?\.txt"
    r"|ejson|geojson|jsonlines|ldjson|archive|dump|gz|zip|tar|tgz|bz2|xz|zst|7z)",
    re.I,
)
_SPACE = re.compile(r"\s*")


class _File(NamedTuple):
    path: Path
    collection: str
    kind: str
    content: bytes | str


@dataclass(frozen=True)
class SeedData:
    """The collections that a world starts with. Nothing may change them."""

    tables: Mapping[str, Table]
    raws: Mapping[str, frozenset[bytes]]
    digests: Mapping[str, str]
    digest: str
    next_id: int

    def object_id(self, n: int) -> ObjectId:
        """The n-th new ObjectId. It sorts after the seed's, as a newer one would."""
        return _object_id(self.next_id + n)


@dataclass
class _Draft:
    documents: list[Located] = field(default_factory=list)
    indexes: list[Located] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    packed: bool = False


def load(source: Source, indexes: Indexes | None) -> SeedData:
    """Read a seed from a folder, a file or a dict."""
    if isinstance(source, Mapping):
        drafts = {name: _Draft(_listed(docs, f"seed[{name!r}]")) for name, docs in source.items()}
    elif not isinstance(source, str | os.PathLike):
        raise SeedError(
            f"A seed is a path, or a dict of collections, not a {type(source).__name__}."
        )
    elif indexes:
        drafts = _from_files(_read(Path(source)))
    else:
        return _cached(_read(Path(source)))
    for name, models in (indexes or {}).items():
        drafts.setdefault(name, _Draft()).indexes += _listed(models, f"indexes[{name!r}]")
    return _build(drafts)


def combined(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()


@functools.lru_cache(maxsize=8)
def _cached(files: tuple[_File, ...]) -> SeedData:
    """Keyed by the files' content, so that an edit is never missed."""
    return _build(_from_files(files))


def _listed(items: Any, where: str) -> list[Located]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise SeedError(f"{where}: expected a list, not a {type(items).__name__}.")
    return [(f"{where}[{at}]", item) for at, item in enumerate(items)]


def _from_files(files: tuple[_File, ...]) -> dict[str, _Draft]:
    drafts: dict[str, _Draft] = {}
    sources: dict[str, Path] = {}
    for file in files:
        name = unquote(file.collection)  # mongodump escapes names
        read: Any = _bson if file.kind == ".bson" else _json
        values = list(read(file.path, file.content))
        if name.startswith("system."):
            _from_system(name, values, drafts)
            continue
        if file.kind == ".metadata.json":
            draft = drafts.setdefault(name, _Draft())
            match values:
                case [(where, dict(metadata))] if metadata.keys() & {"indexes", "options"}:
                    draft.indexes = _listed(metadata.get("indexes", []), f"{where}, indexes")
                    draft.options = _current(metadata.get("options", {}))
                    continue
            raise SeedError(f'{file.path}, line 1: expected one object, {{"indexes": [...]}}.')
        for held, documents in _collections(file, name, values).items():
            if sources.setdefault(held, file.path) != file.path:
                raise SeedError(f"{sources[held]} and {file.path} both hold {held!r}. Keep one.")
            drafts.setdefault(held, _Draft()).documents = documents
    return drafts


def _from_system(name: str, values: list[Located], drafts: dict[str, _Draft]) -> None:
    """Of the server's own collections, only these two hold anything of the app's."""
    if name.startswith("system.buckets."):
        draft = drafts.setdefault(name.removeprefix("system.buckets."), _Draft())
        draft.documents, draft.packed = values, True
    for where, index in values if name == "system.indexes" else ():
        drafts.setdefault(index["ns"].partition(".")[2], _Draft()).indexes.append((where, index))


def _current(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without what early servers wrote of a collection or an index, and later ones refuse."""
    retired = ("create", "flags", "autoIndexId", "dropDups", "safe")
    return {key: value for key, value in options.items() if key not in retired}


def _collections(file: _File, name: str, values: list[Located]) -> dict[str, list[Located]]:
    """One JSON object with nothing in it but lists of documents is a database, not a document."""
    match file.kind, values:
        case ".json", [(where, dict(only))] if "_id" not in only and re.match(
            r"\s*\{", str(file.content)
        ):
            lists = {
                key: _listed(docs, f"{file.path}, [{key!r}]")
                for key, docs in only.items()
                if isinstance(docs, list) and all(isinstance(doc, dict) for doc in docs)
            }
            if lists.keys() == only.keys():
                return lists
            if isinstance(only.get(name), list):
                raise SeedError(
                    f"{where}: this may be one document, or a wrapper around the list in {name!r}. "
                    "For one document, put it in [ ]. For the list, leave only lists of documents."
                )
    return {name: values}


def _build(drafts: dict[str, _Draft]) -> SeedData:
    ids = (
        int(str(doc["_id"]), 16)
        for draft in drafts.values()
        for _, doc in draft.documents
        if isinstance(doc, Mapping) and isinstance(doc.get("_id"), ObjectId)
    )
    counter = itertools.count(max(_FIRST_ID, max(ids, default=0)) + 1)
    for name in drafts:
        if not isinstance(name, str) or not name or "$" in name or name.startswith("system."):
            raise SeedError(
                f"The seed has a collection named {name!r}, which MongoDB reserves or forbids."
            )
    tables = {name: _table(name, drafts[name], counter) for name in sorted(drafts)}
    digests = {name: digest(table.description(), table.raws()) for name, table in tables.items()}
    raws = {name: frozenset(table.raws()) for name, table in tables.items()}
    return SeedData(tables, raws, digests, combined(digests), next(counter))


def _table(name: str, draft: _Draft, counter: Iterator[int]) -> Table:
    table = Table(name, draft.options, packed=draft.packed)
    for where, index in draft.indexes:
        with _blaming(where):
            if (definition := _index(index))["key"] != {"_id": 1}:
                table.add_index(definition)
    for where, doc in draft.documents:
        if not isinstance(doc, Mapping):
            raise SeedError(f"{where}: expected a document, {{...}}, not {doc!r:.60}.")
        with _blaming(where):
            table.put(Row.of(doc if "_id" in doc else {"_id": _object_id(next(counter)), **doc}))
    return table


def _index(index: Any) -> dict[str, Any]:
    if isinstance(index, Mapping) and isinstance(index.get("key"), Mapping):
        key = clean_index(index)["key"]
        index = {**IndexModel(list(key.items())).document, **index}
    elif isinstance(index, IndexModel):
        index = index.document
    else:
        raise ValueError('expected an IndexModel, or an index such as {"key": {"name": 1}}')
    definition = clean_index(bson.decode(bson.encode(index, codec_options=CODEC), CODEC))
    # A server would delete the seed's old documents by its own clock, in the middle of a run.
    definition.pop(TTL, None)
    return _current(definition)


def _object_id(number: int) -> ObjectId:
    return ObjectId((number % 2**96).to_bytes(12))


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (Refused, Rejected, *_BAD_VALUE) as error:
        reason = error.args[0] if isinstance(error, Refused) else error
        raise SeedError(f"{where}: can't be seeded: {reason}.") from None


def _read(seed: Path) -> tuple[_File, ...]:
    """The files of a seed, which is a folder or one file."""
    try:
        paths = sorted(seed.iterdir()) if seed.is_dir() else [seed]
        seed.stat()
    except OSError as error:
        raise SeedError(f"Can't read the seed {error.filename}: {error.strerror}.") from None
    files, room = [], MAX_FILE_BYTES
    for path in (path for path in paths if not _SKIPPED.fullmatch(path.name)):
        match = _NAME.fullmatch(path.name)
        if not (match or _OTHER_DATA.fullmatch(path.name)):
            continue
        check_seed_file(path)
        if not match:
            raise SeedError(
                f"{path}: a seed can't be read from this kind of file, which would leave its "
                "collection empty. Export it as JSON, or move it out of the folder."
            )
        kind = match["kind"].lower()
        content = (read_bytes if kind == ".bson" else read_text)(path, error=SeedError)
        files.append(_File(path, match["name"], kind, content))
        if (room := room - len(content)) < 0:
            raise SeedError(f"{seed} is over the limit of {MAX_FILE_BYTES:,} bytes. Export less.")
    if not files:
        inner = next((path for path in paths if path.is_dir() and path.name[0] != "."), None)
        raise SeedError(
            f"{seed} holds no collection. Name a file after each, ending in .json, .jsonl or .bson"
            + (f", or pass the folder of one database, such as {inner}." if inner else ".")
        )
    return tuple(files)


def _bson(path: Path, data: bytes) -> Iterator[Located]:
    count = 0
    try:
        for count, doc in enumerate(bson.decode_iter(data, CODEC), 1):
            yield f"{path}, document {count}", doc
    except (BSONError, RecursionError) as error:
        raise SeedError(
            f"{path}, document {count + 1}: bad BSON ({error}). Dump it again."
        ) from None


def _json(path: Path, text: str) -> Iterator[Located]:
    """An array of documents, or documents one after another, each with its line."""
    decoder = json.JSONDecoder(object_pairs_hook=_extended_json)
    at, line = 0, 1

    def move(to: int) -> str:
        """Go on to the next character that is not a space, and give it."""
        nonlocal at, line
        end = _SPACE.match(text, to).end()  # type: ignore[union-attr]
        at, line = end, line + text.count("\n", at, end)
        return text[at : at + 1]

    closing = "]" if move(0) == "[" else ""
    more = move(at + len(closing)) != closing
    while more:
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            start = f" (the document starts on line {line})" * (error.lineno != line)
            raise SeedError(
                f"{path}, line {error.lineno}, column {error.colno}: {error.msg}{start}. "
                "A seed is strict JSON: no comments or trailing commas, "
                'and {"$oid": "..."} for an ObjectId.'
            ) from None
        except RecursionError:
            raise SeedError(f"{where}: the document is nested over 100 levels deep.") from None
        except ValueError as error:
            raise SeedError(f"{where}: {error}") from None
        yield where, value
        if (more := move(end) != closing) and closing:
            if not text.startswith(",", at):
                raise SeedError(f"{path}, line {line}: expected a comma or the array's closing ].")
            move(at + 1)
    if closing and move(at + 1):
        raise SeedError(f"{path}, line {line}: there is more after the array's closing ].")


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

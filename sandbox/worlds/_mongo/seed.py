"""Reading a seed as people, `mongoexport` and `mongodump` write one, and checking it."""

import functools
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import bson
from bson import ObjectId
from bson.errors import BSONError
from bson.json_util import object_hook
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
_NAME = re.compile(r"(.+?)(\.metadata\.json|\.jsonl?|\.ndjson|\.bson)(\.gz)?$", re.I)
_SKIPPED = re.compile(r"\..*|prelude\.json(\.gz)?")  # hidden files, and mongodump's own version
_OTHER_DATA = re.compile(
    r".*\.([ct]sv|ya?ml|toml|xml|xlsx?|ods|parquet|avro|sql|sqlite3?|db|js|json[5c]|jsonl?\.txt"
    r"|ejson|geojson|jsonlines|ldjson|archive|dump|gz|zip|tar|tgz|bz2|xz|zst|7z)",
    re.I,
)
_SPACE = re.compile(r"\s*")
_Files = tuple[tuple[Path, Any], ...]  # each with its text, or its BSON


class Seed(NamedTuple):
    """The collections that a world starts with. Nothing may change them."""

    tables: dict[str, Table]
    raws: dict[str, frozenset[bytes]]
    digests: dict[str, str]
    next_id: int  # after the seed's own, as a newer one would be

    def object_id(self, n: int) -> ObjectId:
        return _object_id(self.next_id + n)


@dataclass
class _Draft:
    documents: list[Located] = field(default_factory=list)
    indexes: list[Located] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    packed: bool = False


def load(source: Source, indexes: Indexes | None) -> Seed:
    """Read a seed from a folder, a file or a dict."""
    if isinstance(source, Mapping):
        drafts = {name: _Draft(_listed(docs, f"seed[{name!r}]")) for name, docs in source.items()}
    elif not isinstance(source, str | os.PathLike):
        raise SeedError(f"Give a path or a dict of collections, not a {type(source).__name__}.")
    elif indexes:
        drafts = _drafts(_read(Path(source)))
    else:
        return _cached(_read(Path(source)))
    for name, models in (indexes or {}).items():
        drafts.setdefault(name, _Draft()).indexes += _listed(models, f"indexes[{name!r}]")
    return _build(drafts)


@functools.lru_cache(maxsize=8)
def _cached(files: _Files) -> Seed:
    """Keyed by the files' content, so that an edit is never missed."""
    return _build(_drafts(files))


def _listed(items: Any, where: str) -> list[Located]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise SeedError(f"{where}: expected a list, not a {type(items).__name__}.")
    return [(f"{where}[{at}]", item) for at, item in enumerate(items)]


def _drafts(files: _Files) -> dict[str, _Draft]:
    drafts: dict[str, _Draft] = defaultdict(_Draft)
    sources: dict[str, Path] = {}
    for path, content in files:
        name, kind, _ = _NAME.findall(path.name)[0]
        values = list((_bson if isinstance(content, bytes) else _json)(path, content))
        match unquote(name), kind.lower(), values:  # mongodump escapes names
            # Of the server's own collections, only two hold anything of the app's.
            case "system.indexes", _, _:
                for where, index in values:
                    drafts[index["ns"].partition(".")[2]].indexes += [(where, index)]
            case name, _, _ if name.startswith("system."):
                if (series := name.removeprefix("system.buckets.")) != name:
                    drafts[series].documents, drafts[series].packed = values, True
            case name, ".metadata.json", [(where, {"indexes": _} | {"options": _} as about)]:
                drafts[name].indexes += _listed(about.get("indexes", []), f"{where}, indexes")
                drafts[name].options = _current(about.get("options", {}))
            case _, ".metadata.json", _:
                raise SeedError(f'{path}, line 1: expected one object, {{"indexes": [...]}}.')
            case name, kind, _:
                is_object = kind == ".json" and len(values) == 1 and re.match(r"\s*\{", content)
                held = _collections(path, name, values) if is_object else {name: values}
                for name, documents in held.items():
                    if sources.setdefault(name, path) != path:
                        raise SeedError(f"{sources[name]} and {path} both hold {name!r}. Keep one.")
                    drafts[name].documents = documents
    return drafts


def _current(options: Mapping[str, Any]) -> dict[str, Any]:
    """Without what early servers wrote of a collection or an index, and later ones refuse."""
    retired = ("create", "flags", "autoIndexId", "dropDups", "safe")
    return {key: value for key, value in options.items() if key not in retired}


def _collections(path: Path, name: str, values: list[Located]) -> dict[str, list[Located]]:
    """One JSON object with nothing in it but lists of documents is a database, not a document."""
    [(where, only)] = values
    if isinstance(only, dict) and "_id" not in only:
        if all(type(of) is list and {*map(type, of)} <= {dict} for of in only.values()):
            return {key: _listed(docs, f"{path}, [{key!r}]") for key, docs in only.items()}
        if isinstance(only.get(name), list):
            raise SeedError(
                f"{where}: this may be one document, or a wrapper around the list in {name!r}. "
                "For one document, put it in [ ]. For the list, leave only lists of documents."
            )
    return {name: values}


def _build(drafts: dict[str, _Draft]) -> Seed:
    for name in drafts:
        if not isinstance(name, str) or not name or "$" in name or name.startswith("system."):
            raise SeedError(f"MongoDB reserves or forbids the seed's collection name {name!r}.")
    docs = (doc for draft in drafts.values() for _, doc in draft.documents)
    ids = (doc.get("_id") for doc in docs if isinstance(doc, Mapping))
    counter = count(max([_FIRST_ID, *(int(str(i), 16) for i in ids if type(i) is ObjectId)]) + 1)
    tables = {name: _table(name, drafts[name], counter) for name in sorted(drafts)}
    digests = {name: digest(table.description(), table.raws()) for name, table in tables.items()}
    raws = {name: frozenset(table.raws()) for name, table in tables.items()}
    return Seed(tables, raws, digests, next(counter))


def _table(name: str, draft: _Draft, counter: Iterator[int]) -> Table:
    table, where = Table(name, draft.options, packed=draft.packed), ""
    try:
        for where, index in draft.indexes:  # noqa: B007
            if (definition := _index(index))["key"] != {"_id": 1}:
                table.add_index(definition)
        for where, doc in draft.documents:
            if not isinstance(doc, Mapping):
                raise SeedError(f"{where}: expected a document, {{...}}, not {doc!r:.60}.")
            table.put(Row.of(doc if "_id" in doc else {"_id": _object_id(next(counter)), **doc}))
    except (Refused, Rejected, *_BAD_VALUE) as error:
        reason = error.args[0] if isinstance(error, Refused) else error
        raise SeedError(f"{where}: can't be seeded: {reason}.") from None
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


def _read(seed: Path) -> _Files:
    """The files of a seed, which is a folder or one file."""
    try:
        paths = sorted(seed.iterdir()) if seed.resolve(strict=True).is_dir() else [seed]
    except OSError as error:
        raise SeedError(f"Can't read the seed {seed}: {error.strerror}.") from None
    files, room = [], MAX_FILE_BYTES
    for path in (path for path in paths if not _SKIPPED.fullmatch(path.name)):
        if match := _NAME.fullmatch(path.name):
            check_seed_file(path)
            read = read_bytes if match[2].lower() == ".bson" else read_text
            files.append((path, content := read(path, error=SeedError)))
            if (room := room - len(content)) < 0:
                raise SeedError(f"{seed} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        elif _OTHER_DATA.fullmatch(path.name):
            check_seed_file(path)
            raise SeedError(
                f"{path}: a seed can't be read from this kind of file, which would leave its "
                "collection empty. Export it as JSON, or move it out of the folder."
            )
    if not files:
        inner = next((path for path in paths if path.is_dir() and path.name[0] != "."), None)
        raise SeedError(
            f"{seed} holds no collection. Name a file after each, ending in .json, .jsonl or .bson"
            + (f", or pass the folder of one database, such as {inner}." if inner else ".")
        )
    return tuple(files)


def _bson(path: Path, data: Any) -> Iterator[Located]:
    places = (f"{path}, document {number}" for number in count(1))
    try:
        for doc in bson.decode_iter(data, CODEC):
            yield next(places), doc
    except (BSONError, RecursionError) as error:
        raise SeedError(f"{next(places)}: bad BSON ({error}). Dump it again.") from None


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
    is_date = isinstance(date := doc.get("$date", 0), str) and len(doc) == 1
    try:  # pymongo reads only the spelling of a date that mongoexport writes
        return datetime.fromisoformat(date.strip().upper()) if is_date else object_hook(doc)
    except Exception as error:  # each type's constructor fails in its own way
        if is_date:
            raise ValueError(f"{date!r} is not an ISO 8601 date, such as 2026-05-01.") from None
        raise ValueError(f"{doc!r} is not valid Extended JSON ({error}).") from None

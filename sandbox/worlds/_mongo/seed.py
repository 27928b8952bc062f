"""A seed: checked, digested, and shared by every world that is built from it."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import bson
from bson import ObjectId
from bson.errors import BSONError
from pymongo import IndexModel

from sandbox.worlds._mongo import seed_files
from sandbox.worlds._mongo.errors import Refused, Rejected, SeedError
from sandbox.worlds._mongo.seed_files import Located, SeedFile
from sandbox.worlds._mongo.table import CODEC, Row, Table, clean_index, digest

Source = str | os.PathLike[str] | Mapping[str, Iterable[Mapping[str, Any]]]
Indexes = Mapping[str, Iterable[IndexModel | Mapping[str, Any]]]

_FIRST_ID = 0x5E0BE100 << 64  # an ObjectId made at the start of 2020
_BAD_VALUE = (BSONError, ValueError, TypeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class Seed:
    """The collections that a world starts with. Nothing may change them."""

    tables: Mapping[str, Table]
    raws: Mapping[str, frozenset[bytes]]
    digests: Mapping[str, str]
    digest: str
    next_id: int

    def object_id(self, n: int) -> ObjectId:
        """The n-th new ObjectId. It sorts after the seed's, as a newer one would."""
        return _object_id(self.next_id + n)

    @staticmethod
    def combine(digests: Mapping[str, str]) -> str:
        return hashlib.sha256(json.dumps(sorted(digests.items())).encode()).hexdigest()


@dataclass
class _Draft:
    documents: list[Located] = field(default_factory=list)
    indexes: list[Located] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


def load(source: Source, indexes: Indexes | None) -> Seed:
    """Read a seed from a folder, a file or a dict."""
    if isinstance(source, Mapping):
        drafts = _from_mapping(source, "seed")
    elif not isinstance(source, str | os.PathLike):
        raise SeedError(
            f"A seed is a path, or a dict of collections, not a {type(source).__name__}."
        )
    else:
        files, alone = seed_files.read(Path(source)), Path(source).is_file()
        if not indexes:
            return _cached(files, alone)
        drafts = _from_files(files, alone)
    for name, models in (indexes or {}).items():
        drafts.setdefault(name, _Draft()).indexes += _listed(models, f"indexes[{name!r}]")
    return _build(drafts)


@functools.lru_cache(maxsize=8)
def _cached(files: tuple[SeedFile, ...], alone: bool) -> Seed:
    """Keyed by the files' bytes, so that an edit is never missed."""
    return _build(_from_files(files, alone))


def _listed(items: Any, where: str) -> list[Located]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise SeedError(f"{where}: expected a list, not a {type(items).__name__}.")
    return [(f"{where}[{at}]", item) for at, item in enumerate(items)]


def _from_mapping(source: Mapping[str, Any], where: str) -> dict[str, _Draft]:
    return {name: _Draft(_listed(docs, f"{where}[{name!r}]")) for name, docs in source.items()}


def _from_files(files: tuple[SeedFile, ...], alone: bool) -> dict[str, _Draft]:
    drafts: dict[str, _Draft] = {}
    sources: dict[str, Path] = {}
    for file in files:
        name = unquote(file.collection)  # mongodump escapes names
        draft, values = drafts.setdefault(name, _Draft()), list(file.values())
        if file.kind == ".metadata.json":
            match values:
                case [(where, dict(metadata))] if metadata.keys() & {"indexes", "options"}:
                    draft.indexes = _listed(metadata.get("indexes", []), f"{where}, indexes")
                    draft.options = metadata.get("options", {})
                case _:
                    raise SeedError(
                        f'{file.path}, line 1: expected one object, {{"indexes": [...]}}.'
                    )
        elif sources.setdefault(name, file.path) != file.path:
            raise SeedError(f"{sources[name]} and {file.path} both hold {name!r}. Keep one.")
        elif alone and file.kind == ".json" and _is_database(values):
            return _from_mapping(values[0][1], f"{file.path}, ")
        else:
            draft.documents = values
    return drafts


def _is_database(values: list[Located]) -> bool:
    match values:
        case [(_, dict(only))]:
            return all(isinstance(docs, list) for docs in only.values())
    return False


def _build(drafts: dict[str, _Draft]) -> Seed:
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
    return Seed(tables, raws, digests, Seed.combine(digests), next(counter))


def _table(name: str, draft: _Draft, counter: Iterator[int]) -> Table:
    table = Table(name, draft.options)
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
    definition.pop("expireAfterSeconds", None)
    return definition


def _object_id(number: int) -> ObjectId:
    return ObjectId((number % 2**96).to_bytes(12))


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except (Refused, Rejected, *_BAD_VALUE) as error:
        reason = error.args[0] if isinstance(error, Refused) else error
        raise SeedError(f"{where}: can't be seeded: {reason}.") from None

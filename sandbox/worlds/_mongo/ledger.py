"""What has happened to a world since its seed, so that a read costs no digest and no reset."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import bson
from bson import CodecOptions, DatetimeConversion, ObjectId

from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox.worlds._mongo.habits import Habits
from sandbox.worlds._mongo.seed import SeedData, combined
from sandbox.worlds._mongo.table import CODEC, TTL, digest, mapped
from sandbox.worlds._shared import FOLDER_PREFIX, portable, row_changes

Contents = tuple[str, Iterable[bytes]]  # a collection's description, and its documents' BSON
_LOSSLESS: CodecOptions[Any] = CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_MS)
_AS_READ = CODEC.with_options(datetime_conversion=DatetimeConversion.DATETIME_AUTO)


class Ledger:
    """The digest of each collection, which of them are stale, and the ids drawn."""

    def __init__(self, seed: SeedData, habits: Habits) -> None:
        self.seed, self.habits = seed, habits
        self.unpacked: dict[str, list[bytes]] = {}  # the measurements of seeded buckets
        self.closed = False
        self.drawing = threading.RLock()  # so that no two threads get the same id
        self.clear()

    def clear(self) -> None:
        """Note that the world is at its seed."""
        self.object_ids = 0
        self.offered = 0  # of those, the ones drawn for upserts since the last digest
        self.pending: SandboxError | None = None
        self.stale: set[str] = set()
        self.reads: Counter[str] = Counter()  # by collection, commands sent here that only read
        self.lifetimes: dict[tuple[str, str], Any] = {}  # asked for, by collection and index
        self.digests = dict(self.seed.digests)
        self._documents = self.seed.digest

    def check_open(self) -> None:
        if self.closed:
            raise SandboxError(
                "This MongoWorld is closed. Use it before close(), or build another."
            )

    def stop(self, error: SandboxError) -> SandboxError:
        """Keep `error` for `fingerprint()` to raise, in case the tool catches it."""
        self.pending = self.pending or error
        return error

    def draw_object_id(self, *, offer: bool = False) -> ObjectId:
        with self.drawing:
            self.offered += offer
            self.object_ids += 1
            return self.seed.object_id(self.object_ids - 1)

    def changed(self) -> set[str]:
        """The collections that may differ from the seed."""
        return self.stale | {name for name, _ in self.digests.items() ^ self.seed.digests.items()}

    def fingerprint(self, read: Callable[[str], Contents | None], uuids: int) -> str:
        """Digest the world. `read` gives a collection's contents, or None if there is none."""
        if self.pending:
            raise self.pending
        before = self._documents
        if self.stale:
            fresh = self.digests | {name: self._digest(name, read(name)) for name in self.stale}
            self.digests = {name: value for name, value in fresh.items() if value}
            self._documents = combined(self.digests)
            self.stale = set()
        if self._documents == before:  # none was taken
            self.object_ids -= self.offered
        self.offered = 0
        return _fingerprint(self._documents, self.object_ids, uuids)

    def changes(self, read: Callable[[str], Contents | None]) -> list[Change]:
        changes = []
        for name in sorted(self.changed()):
            table, contents = self.seed.tables.get(name), read(name)
            old = self.unpacked.get(name, table.raws() if table else [])
            new = list(contents[1]) if contents else []
            same = set(old).intersection(new)
            sides = (
                [bson.decode(r, _AS_READ) for r in raws if r not in same] for raws in (old, new)
            )
            changes += row_changes(name, ["_id"], *sides)
        return changes

    def seed_hash(self) -> str:
        return _fingerprint(self.seed.digest, 0, 0)

    def _digest(self, name: str, contents: Contents | None) -> str | None:
        if contents is None:
            return None
        (description, raws), seeded = contents, self.seed.raws.get(name, frozenset())
        indexes, options = json.loads(description)
        for index, definition in indexes.items():
            if (seconds := self.lifetimes.get((name, index))) is not None:
                definition[TTL] = seconds
        description = json.dumps([indexes, options], sort_keys=True)
        return digest(description, (raw if raw in seeded else _unordered(raw) for raw in raws))


def _unordered(raw: bytes) -> bytes:
    """A written document with its fields sorted, as a server shuffles them in an upsert."""

    def ordered(doc: dict[str, Any]) -> dict[str, Any]:
        return {k: ordered(v) if isinstance(v, dict) else v for k, v in sorted(doc.items())}

    doc = bson.decode(raw, _LOSSLESS)
    if FOLDER_PREFIX.encode() in raw:
        doc = mapped(doc, lambda value: portable(value) if type(value) is str else value)
    return bson.encode({"": ordered(doc)}, codec_options=_LOSSLESS)


def _fingerprint(*state: str | int) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()


def lost(error: Exception) -> SandboxError:
    """The error for a server that stops answering, which is no answer of the tool's."""
    return SandboxError(f"MongoWorld lost the server at its uri: {error}")

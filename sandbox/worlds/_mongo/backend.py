"""What a world's database has in common, embedded or real: what has happened since its seed."""

import hashlib
import json
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import bson
from bson import CodecOptions, DatetimeConversion, ObjectId

from sandbox._errors import SandboxError
from sandbox._protocols import Change
from sandbox.worlds._mongo.habits import Habits
from sandbox.worlds._mongo.seed import Seed
from sandbox.worlds._mongo.table import CODEC, TTL, digest, mapped
from sandbox.worlds._shared import FOLDER_PREFIX, portable, row_changes

Contents = tuple[str, Iterable[bytes]]  # a collection's description, and its documents' BSON
_LOSSLESS: CodecOptions[Any] = CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_MS)
_AS_READ = CODEC.with_options(datetime_conversion=DatetimeConversion.DATETIME_AUTO)


class Backend(ABC):
    """It keeps each collection's digest, so that a read costs no digest and no reset."""

    client: Any

    def __init__(self, seed: Seed, name: str, *, is_random: bool = False) -> None:
        self.seed, self.name, self.is_random = seed, name, is_random
        self.habits = Habits(lambda command: self.client[name].command(command))
        self.unpacked: dict[str, list[bytes]] = {}  # the measurements of seeded buckets
        self.closed = False
        self.drawing = threading.RLock()  # so that no two threads get the same id
        self._start()

    @abstractmethod
    def contents(self, name: str) -> Contents | None: ...

    @abstractmethod
    def restore(self) -> None:
        """Put back the collections that have changed."""

    def look(self) -> None:
        """Mark as stale whatever has been written."""
        self.prepare()
        if self.pending:
            raise self.pending

    def prepare(self) -> None:
        """Comes before each use."""
        if self.closed:
            raise SandboxError("This MongoWorld is closed. Use it before close(), or make another.")

    def close(self) -> None:
        self.closed = True

    def reset(self) -> None:
        self.prepare()
        self.restore()
        self._start()
        self.habits.lose(self.name)

    def _start(self) -> None:
        self.object_ids = 0
        self.offered = 0  # of those, the ones drawn for upserts since the last digest
        self.pending: SandboxError | None = None
        self.stale: set[str] = set()
        self.reads: Counter[str] = Counter()  # by collection, commands sent here that only read
        self.lifetimes: dict[tuple[str, str], Any] = {}  # asked for, by collection and index
        self._digests = self.seed.digests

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
        return self.stale | {name for name, _ in self._digests.items() ^ self.seed.digests.items()}

    def fingerprint(self, uuids: int) -> str:
        self.look()
        fresh = self._digests | {name: self._digest(name) for name in self.stale}
        before, self._digests = self._digests, {name: of for name, of in fresh.items() if of}
        self.object_ids -= self.offered if self._digests == before else 0  # none was taken
        self.stale, self.offered = set(), 0
        return fingerprint_of(tuple(self._digests.items()), self.object_ids, uuids)

    def changes(self) -> list[Change]:
        self.look()
        changes = []
        for name in sorted(self.changed()):
            table, contents = self.seed.tables.get(name), self.contents(name)
            old = self.unpacked.get(name, table.raws() if table else [])
            new = list(contents[1]) if contents else []
            same = set(old).intersection(new)
            sides = ([bson.decode(r, _AS_READ) for r in of if r not in same] for of in (old, new))
            changes += row_changes(name, ["_id"], *sides)
        return changes

    def _digest(self, name: str) -> str:
        if not (contents := self.contents(name)):
            return ""
        (indexes, options), seeded = json.loads(contents[0]), self.seed.raws.get(name, ())
        for index, definition in indexes.items():
            if (seconds := self.lifetimes.get((name, index))) is not None:
                definition[TTL] = seconds
        raws = (raw if raw in seeded else _unordered(raw) for raw in contents[1])
        return digest(json.dumps([indexes, options], sort_keys=True), raws)


def _unordered(raw: bytes) -> bytes:
    """A written document with its fields sorted, as a server shuffles them in an upsert."""

    def ordered(doc: dict[str, Any]) -> dict[str, Any]:
        return {k: ordered(v) if isinstance(v, dict) else v for k, v in sorted(doc.items())}

    doc = bson.decode(raw, _LOSSLESS)
    if FOLDER_PREFIX.encode() in raw:
        doc = mapped(doc, lambda value: portable(value) if type(value) is str else value)
    return bson.encode({"": ordered(doc)}, codec_options=_LOSSLESS)


@lru_cache(maxsize=64)
def fingerprint_of(digests: tuple[tuple[str, str], ...], object_ids: int, uuids: int) -> str:
    documents = hashlib.sha256(json.dumps(sorted(digests)).encode()).hexdigest()
    return hashlib.sha256(json.dumps([documents, object_ids, uuids]).encode()).hexdigest()

"""A seeded, embedded Mongo database."""

import hashlib
from pathlib import Path
from typing import Any

import bson
import mongomock
from bson import json_util


class MongoWorld:
    """A database seeded from a folder of `<collection>.jsonl` files in Extended JSON."""

    def __init__(self, seed: str | Path) -> None:
        self._seed = Path(seed)
        self.db: Any = mongomock.MongoClient()["sandbox"]
        self.reset()

    def reset(self) -> None:
        """Go back to the seed."""
        for name in self.db.list_collection_names():
            self.db.drop_collection(name)
        for path in sorted(self._seed.glob("*.jsonl")):
            lines = path.read_text(encoding="utf-8-sig").split("\n")
            self.db[path.stem].insert_many(json_util.loads(line) for line in lines if line.strip())

    def fingerprint(self) -> str:
        """Digest every document."""
        digest = hashlib.sha256()
        for name in sorted(self.db.list_collection_names()):
            digest.update(bson.encode({name: list(self.db[name].find())}))
        return digest.hexdigest()

    def close(self) -> None:
        """Release the database."""
        self.db.client.close()

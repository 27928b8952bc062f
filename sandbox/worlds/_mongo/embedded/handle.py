"""What the embedded client, database, collection and cursor have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar

import bson
from bson import CodecOptions

from sandbox.worlds._mongo.embedded.store import Store
from sandbox.worlds._mongo.table import CODEC


class Handle:
    """Stands in for a pymongo class, and refuses each method of it that is not written here.

    Values go in and out through BSON, as they would over a wire. So they change as they would
    there, and the caller never holds a stored document.
    """

    _stands_for: ClassVar[type]

    def __init__(self, store: Store, codec_options: CodecOptions[Any] = CODEC) -> None:
        self._store = store
        self._ledger = store.ledger
        self.codec_options = codec_options

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by, in a tool or in a pydantic model that holds the database."""
        return self._stands_for

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if hasattr(self._stands_for, name):
            raise self._store.refuse(f"{self._stands_for.__name__}.{name}")
        return self._child(name)

    def _child(self, name: str, /) -> Any:
        raise AttributeError(f"{self._stands_for.__name__!r} object has no attribute {name!r}")

    def _send(self, value: Any) -> Any:
        return bson.decode(bson.encode({"": value}, codec_options=self.codec_options), CODEC)[""]

    def _receive(self, doc: Mapping[str, Any]) -> Any:
        # Nested, because at the top level encoding would move _id to the front.
        return bson.decode(bson.encode({"": doc}, codec_options=CODEC)[6:-1], self.codec_options)

    def _codec(self, codec_options: Any, preferences: Mapping[str, Any]) -> Any:
        """With one copy of the data, read and write preferences change nothing, except `w=0`."""
        concern = preferences.get("write_concern")
        if concern is not None and not concern.acknowledged:
            raise self._store.refuse("unacknowledged writes")
        return codec_options or self.codec_options


class Named(Handle):
    """A database or a collection. Two handles on the same one are equal."""

    name: str
    __iter__ = None

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Named) and other._store is self._store and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __bool__(self) -> bool:
        return bool(self._stands_for.__bool__(self))  # type: ignore[attr-defined]  # it raises

"""A Mongo in this process, behind the part of pymongo's interface that it can keep to."""

from sandbox.worlds._mongo.embedded.database import Client
from sandbox.worlds._mongo.embedded.store import Store
from sandbox.worlds._mongo.ledger import Ledger


class Embedded:
    """The backend of a world that has no `uri`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._store = Store(ledger)
        self.db = Client(self._store).get_database()

    def fingerprint(self) -> str:
        return self._ledger.fingerprint(self._store.contents)

    def reset(self) -> None:
        self._store.reset()

    def close(self) -> None:
        self._ledger.closed = True
        self._store.reset()

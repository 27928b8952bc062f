"""An outcome as JSON bytes, which stay bytes until they are served."""

import msgspec
from msgspec import Raw

from sandbox._calls import Outcome
from sandbox._codec import Coder, key
from sandbox._errors import CassetteError

ABSENT = Raw()


class Stored(msgspec.Struct, kw_only=True, gc=False):
    """Holds `result` or `error`; for a stream, `items` and then perhaps `error` or `returned`."""

    result: Raw = ABSENT
    items: Raw = ABSENT
    error: Raw = ABSENT
    returned: Raw = ABSENT

    def parts(self) -> dict[str, Raw]:
        """The fields that are present."""
        if self.result:  # which then stands alone
            return {"result": self.result}
        return {name: raw for name in Stored.__struct_fields__ if (raw := getattr(self, name))}

    def same_outcome(self, other: "Stored") -> bool:
        """Compare values, since a hand edit may have changed the spacing."""
        ours, theirs = self.parts(), other.parts()
        return ours == theirs or key(parse_parts(ours)) == key(parse_parts(theirs))


def parse(raw: Raw | bytes) -> object:
    """The JSON tree in `raw`, with its tags left as they are."""
    try:
        return msgspec.json.decode(raw)
    except (ValueError, RecursionError) as error:
        raise CassetteError(f"a stored value is not valid JSON: {error}") from None


def parse_parts(parts: dict[str, Raw]) -> dict[str, object]:
    return {name: parse(raw) for name, raw in parts.items()}


def store(outcome: Outcome, coder: Coder, *, stream: bool) -> Stored:
    stored = Stored()
    if stream:
        stored.items = Raw(coder.dumps(outcome.result))
    elif outcome.error is None:
        stored.result = Raw(coder.dumps(outcome.result))
    if outcome.error is not None:
        stored.error = Raw(coder.dumps(outcome.error))
    if outcome.returned is not None:
        stored.returned = Raw(coder.dumps(outcome.returned))
    return stored


def revive(stored: Stored, coder: Coder) -> Outcome:
    """A fresh copy each time, so that nobody can change the recording through it."""
    if stored.result:
        return Outcome(coder.loads(bytes(stored.result)))
    outcome = Outcome()
    if stored.items:
        outcome.result = coder.loads(bytes(stored.items))
        if type(outcome.result) is not list:
            raise CassetteError('"items" must be a list.')
    if stored.returned:
        outcome.returned = coder.loads(bytes(stored.returned))
    if stored.error:
        outcome.error = coder.loads(bytes(stored.error))
        if not isinstance(outcome.error, Exception):
            raise CassetteError('"error" must be a stored exception. Record this call again.')
        if stored.items and isinstance(outcome.error, StopIteration | StopAsyncIteration):
            name = type(outcome.error).__name__
            raise CassetteError(f"A stream can't fail with {name}, which only marks its end.")
    return outcome

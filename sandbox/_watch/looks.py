"""What a call would read, as a line holds it, and how a line differs from that."""

import ast
import functools
import os
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from sandbox._codec import stored
from sandbox._errors import CassetteError
from sandbox._inspect.project import in_project
from sandbox._redaction import is_credential
from sandbox._watch.code import Code, file_of, part_of
from sandbox._watch.frames import Place
from sandbox._watch.inputs import FILE, VARIABLE
from sandbox._watch.memory import PRESENT, Memory
from sandbox._watch.reads import FIELDS, THERE, WHOLE, Reach, Read, fields_in, is_cached
from sandbox._watch.snapshot import ABSENT, ENVIRON, View, children_of, form_of
from sandbox._watch.source import syntax_of
from sandbox._watch.values import ANYTHING, Masks, Seen, is_scalar, name_of, short

_BACKEND = "+"  # starts the digest of what a replay may lack: a container, or a server's address


class Value(NamedTuple):
    digest: str
    clear: Any = "other data"  # as a line's `bound` would hold it
    public: bool = False  # so it is stored in clear
    stored: bool = True  # else it is compared only if a line has it
    strict: bool = False  # it is not what the source wrote, which a line must show
    lax: bool = False  # it is missing, as a backend may be

    def matches(self, was: str) -> bool:
        is_excused = self.lax and was.startswith(_BACKEND)
        return was == self.digest or ANYTHING in (was, self.digest) or is_excused


_HARMLESS = Value(ANYTHING, stored=False)


class Difference(NamedTuple):
    name: str
    shown: tuple[Any, ...] = ()  # what it was and is, where the cassette has it in clear


class Look:
    """`seen` and `slots` hold all that `values` were made from."""

    def __init__(
        self, reach: Reach, values: dict[str, Value], seen: list[Seen], slots: list[Any]
    ) -> None:
        self.reach, self.values, self.seen, self.slots = reach, values, seen, slots
        self.bound, self.digests = encoded(values)
        self.verdicts: dict[tuple[bytes, bytes], tuple[list[Difference], dict[str, str]]] = {}


def encoded(values: Mapping[str, Value]) -> tuple[Raw, Raw]:
    """`digests` is there, if only empty, wherever format 2 would compare less."""
    kept = sorted(item for item in values.items() if item[1].stored)
    bound = {name: value.clear for name, value in kept if value.public}
    digests = {name: value.digest for name, value in kept if not value.public}
    marked = digests or any(
        v.clear is None or not (v.public or v.digest == ANYTHING) for v in values.values()
    )
    return (
        Raw(msgspec.json.encode(bound)) if bound else stored.ABSENT,
        Raw(msgspec.json.encode(digests)) if marked else stored.ABSENT,
    )


class Lens(NamedTuple):
    """How one tool's reads become values. `code` is `None` where that is not compared."""

    memory: Memory
    masks: Masks
    counts: Callable[[str], bool]  # whether a name is not ignored
    code: Code | None

    def look(self, reach: Reach, reads: list[Read], base: Look | None = None) -> Look:
        """With `base`, `reads` are a call's rows, and `base` has the rest."""
        seen: list[Seen] = []
        values = dict(base.values) if base else self._beside_reads(reach)
        for read in reads:
            name = ".".join(read.place.path)
            if self.counts(name) and (value := self._value(read, reach, seen)):
                values[name] = value
        if base:
            rows = (read.place for read in reads if read.place.owner and read.place.slot)
            slots = [(p.owner.value, p.slot[1], p.value, p.path) for p in rows]  # type: ignore[union-attr,index]
            return Look(reach, values, base.seen + seen, base.slots + slots)
        return Look(
            reach, values, seen, [s for at, s in reach.steps.items() if at not in reach.memos]
        )

    def _beside_reads(self, reach: Reach) -> dict[str, Value]:
        """The code that its digest has missed, and the scalars that the tool only sets."""
        values, code = {}, self.code
        for name, digest in map(part_of, filter(syntax_of, reach.functions.values())):
            if code and not _is_part(name, code):
                values[f"code of {name}"] = Value(digest)
        for place in reach.assigned.values():
            if is_scalar(place.value) or place.value is ABSENT:
                value = self._plain(Read(place, WHOLE), reach.view)
                values[".".join(place.path)] = value._replace(stored=False)
        return {name: value for name, value in values.items() if self.counts(name)}

    def _value(self, read: Read, reach: Reach, seen: list[Seen]) -> Value | None:
        """What is as the source wrote it is left to the code's digest."""
        place = read.place
        if place.is_memo and (place.value is None or place.value is ABSENT):
            return None
        value = self._plain(read, reach.view, seen, injected=reach.is_injected(place))
        if form_of(place.value) in ("code", "namespace") and not (place.public or place.literal):
            name = place.path[-1]
            is_own = name_of(place.value).rpartition(".")[2] == name or name.endswith("__")
            return value._replace(stored=not is_own, strict=not is_own and len(place.path) <= 2)
        if not place.literal:
            return value
        written = self._plain(read._replace(place=place._replace(value=place.literal[0])), PRESENT)
        if value.digest != written.digest:
            return value._replace(public=False, stored=True, strict=place.value is not None)
        names = (step.partition("[")[0].rstrip("'") for step in place.path)
        is_covered = not self.code or any(_is_part(name, self.code) for name in names)
        return value._replace(public=False, stored=not is_covered and place.path != ("the clock",))

    def _plain(
        self, read: Read, view: View, seen: list[Seen] | None = None, *, injected: bool = False
    ) -> Value:
        (place, extent, lax), memory = read, self.memory
        value, name, form = place.value, place.path[-1].partition("[")[0], form_of(place.value)
        if value is ABSENT:
            is_harmless = (
                self.masks.shown(name, "0" if name.lower().endswith("port") else "a.b") == ANYTHING
            )
            return (
                _HARMLESS
                if is_harmless
                else Value("absent", None, lax=lax or place.path[0] == "os")
            )
        if extent == THERE and place.owner:  # a row
            return Value("there")
        if is_scalar(value):
            return self._scalar(name, value, injected=injected, public=place.public, lax=lax)
        is_installed = form == "opaque" or (form == "code" and not in_project(file_of(value)))
        if is_installed or memory.in_world(value) or _is_stub(value):
            return _HARMLESS
        kind = "" if place.path == ("self",) else name_of(value)  # a stand-in may be a subclass
        if form in ("code", "namespace") or extent == THERE:
            return Value(_BACKEND + short(kind))
        make = functools.partial(self.masks.digest, name, value, view, memory.in_world)
        if extent == FIELDS:
            held: Seen = {id(value): (value, view.contents(value))}
            keys = fields_in(type(value), held[id(value)][1])
            digest = short(
                repr([kind, sorted(repr(k) for k in keys if not is_cached(type(value), k))])
            )
        elif seen is None:
            digest = make(held := {})
        else:
            key = name, self.masks.root, self.masks.reveal, len(view.ledgers) > 1 and view
            digest, held = memory.whole(value).digest(key, view, make)
        (seen if seen is not None else []).append(held)
        return Value(_BACKEND + digest)

    def _scalar(self, name: str, value: Any, *, injected: bool, public: bool, lax: bool) -> Value:
        redactor, bare = self.masks.redactor, name.lstrip("_")
        # A token may be one that a tool gives out, and then keeps a placeholder of its own.
        if type(value) is str and "token" not in bare.lower() and is_credential(bare, value):
            redactor.learn(bare, value)  # since it may come back in a reply
        shown = self.masks.shown(name, value, injected=injected)
        if shown == ANYTHING or (clear := self.masks.in_clear(bare, shown)) == ANYTHING:
            return _HARMLESS
        if type(shown) is str and shown.startswith("://"):
            return Value(_BACKEND + short(repr(clear)), "a URL")
        return Value(short(repr(clear)), clear, public, lax=lax and value is None)

    def variable(self, name: str, view: View) -> Value:
        value = view.get(ENVIRON, os.environ.encodekey(name))
        place = Place(("os", "environ", name), value if value is ABSENT else os.fsdecode(value))
        return self._plain(Read(place, WHOLE), view)

    def compare(
        self, bound: Raw, digests: Raw, look: Look
    ) -> tuple[list[Difference], dict[str, str]]:
        """Only names that both have, as a client hides some. Also gives the files and variables."""
        try:
            clear = msgspec.json.decode(bound or b"{}", type=dict[str, Any])
            hashed = msgspec.json.decode(digests or b"{}", type=dict[str, str])
        except msgspec.ValidationError:
            raise CassetteError('"bound" must be an object, and "digests" one of texts.') from None
        found, hides = [], self.masks.redactor.hides  # a later call may have shown a secret
        for name, was in clear.items():
            now = look.values.get(name) or self._look_up(name, look)
            if was is None and not digests and now.digest.startswith(_BACKEND):
                continue  # format 2 knew only scalars
            if (
                now.digest != ANYTHING
                and repr(was) != repr(now.clear)
                and not hides(was, now.clear)
            ):
                found.append(Difference(name, (was, now.clear)))
        for name, now in look.values.items() if digests else ():
            is_new = now.strict and now.digest != ANYTHING and name not in clear
            if not now.matches(hashed[name]) if name in hashed else is_new:
                found.append(Difference(name))
        inputs = (name for name in hashed if name.startswith((FILE, VARIABLE)))
        return found, {n: hashed[n] for n in inputs if n not in look.values and self.counts(n)}

    def _look_up(self, name: str, look: Look) -> Value:
        """A scalar that a line names, though it is now part of a whole, as with format 2."""
        steps, view = tuple(name.split(".")), look.reach.view
        size = next((n for n in range(len(steps), 0, -1) if steps[:n] in look.reach.places), 0)
        if not (size and self.counts(name)) or (place := look.reach.places[steps[:size]]).is_memo:
            return _HARMLESS
        value = place.value
        if value is None and size < len(steps):  # a guest is not Ann, but there may be no backend
            known = look.values.get(".".join(place.path))
            return known if known and not known.lax else _HARMLESS
        for step in steps[size:]:
            inside = {} if self.memory.in_world(value) else children_of(value, view.contents)
            if (value := inside.get(step, ABSENT)) is ABSENT:
                return _HARMLESS
        return self._plain(Read(Place(steps, value, public=True), THERE), view)


def row_of(read: Read, args: Mapping[str, Any], view: View) -> Read:
    """It is the whole table, if the argument may not be the key that the tool will use."""
    table, name = read.place.value
    key, place = args.get(name, ABSENT), read.place._replace(public=False, slot=None)
    kinds = {type(each) for each, _ in zip(dict.keys(table.value), range(8), strict=False)}
    if key is ABSENT or not is_scalar(key) or (kinds and type(key) not in kinds):
        return Read(place._replace(value=table.value), WHOLE, lax=True)
    written = table.literal[0] if table.literal else None
    literal = (written.get(key, ABSENT),) if type(written) is dict else ()
    value, slot = view.get(table.value, key), (id(table.value), key)
    return Read(place._replace(value=value, literal=literal, owner=table, slot=slot), read.extent)


def _is_part(name: str, code: Code) -> bool:
    """Whether the code's digest has it: by that name, with its module's, or inside another."""
    return any(f"{name}.".startswith(f"{p}.") or p.endswith(f".{name}") for p in code.parts)


def _is_stub(value: Any) -> bool:
    """A function that only fails stands for a backend that a replay must not reach."""
    if type(value) is not FunctionType or not (syntax := syntax_of(value)):
        return False
    body = syntax[1].body
    last = body[-1] if isinstance(body, list) else body
    if not isinstance(last, ast.Raise | ast.Assert | ast.Expr | ast.Call | ast.BinOp):
        return False
    fails = ast.unparse(last).startswith(("raise", "assert False", "pytest.fail(", "1 / 0"))
    return fails and not any(isinstance(n, ast.Return | ast.Yield) for n in ast.walk(syntax[1]))

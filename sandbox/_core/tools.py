"""What a sandbox knows of each tool, and of one call to it."""

import copy
import dis
import functools
import hashlib
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import PurePath
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

import msgspec
from msgspec import Raw

from sandbox._calls import Call, Status, matches
from sandbox._cassette.format import Inside, Line, code_id
from sandbox._codec import ignore, plain_json
from sandbox._codec.stored import ABSENT, Stored
from sandbox._errors import SandboxError, SandboxWarning
from sandbox._inspect.signatures import Kind, signature_of, unbind, unbind_dispatched
from sandbox._redaction import is_credential
from sandbox._redaction.names import test_for
from sandbox._shapes import from_json_text
from sandbox._trace import Entry
from sandbox._watch.code import Code
from sandbox._watch.memory import Moment
from sandbox._watch.snapshot import is_scalar
from sandbox._watch.surroundings import Reader, Surroundings
from sandbox.faults._plan import Injection

if TYPE_CHECKING:
    from sandbox._core.real import Real, Ticket

Names = str | Iterable[str]
Ignore = Names | Mapping[str, Names]

_MUTATORS = {"add", "append", "clear", "extend", "pop", "remove", "setdefault", "update"}
_NOTHING: Mapping[str, Any] = MappingProxyType({})
_INCIDENTAL = re.compile(  # cassettes hold keys that were made by this rule
    r"(\w*_)?((run|call|tool_use|trace|span|request|correlation|invocation)_?id|checkpoint_\w+"
    r"|path|folder|directory|url|uri|dsn|endpoint|token)=.*|(\w*_)?port=\d+"
    r"|\w*(thread|session|conversation)_?id=.*[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}.*"
    r"|\w+=((\.{0,2}|~|[a-z]:)[/\\].*|[\w+.-]+://.*|(localhost|\d+(\.\d+){3}|::1)(:\d+)?"
    r"|:memory:|.*\.(db|sqlite3?))",
    re.IGNORECASE,
)
ARRANGE = "arrange."  # starts the name of a set-up's line


class Volatile:
    """What varies from run to run and does not matter, as `volatile=` names it."""

    def __init__(self, rules: str | re.Pattern[str] | Iterable[str | re.Pattern[str]]) -> None:
        listed = list(rules) if isinstance(rules, Iterable) and type(rules) is not str else [rules]
        self._names = [rule for rule in listed if isinstance(rule, str)]
        self._patterns = [rule for rule in listed if isinstance(rule, re.Pattern)]
        if len(self._names) + len(self._patterns) < len(listed):
            raise TypeError(
                f'volatile takes field names and patterns, such as ["reason", re.compile(...)]; '
                f"got {rules!r}."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Volatile) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((*self._names, *self._patterns))

    def masked(self, tree: Any) -> Any:
        """A stored tree less those fields, at any depth and in JSON text, and those matches."""
        if type(tree) is list:
            return [self.masked(item) for item in tree]
        if type(tree) is dict:
            return {k: self.masked(v) for k, v in tree.items() if not matches(k, *self._names)}
        if type(tree) is not str:
            return tree
        for pattern in self._patterns:
            tree = pattern.sub("...", tree)
        parsed = self._names and from_json_text(tree)
        return masked if parsed and (masked := self.masked(parsed)) != parsed else tree


@dataclass(eq=False)
class Tool:
    name: str
    writes: bool | None  # None where nothing was declared
    external: bool
    repeatable: bool
    passthrough: bool
    records_http: bool
    ignored: ignore.Paths
    volatile: Volatile | None
    vary: Callable[[Call], Any] | None
    status: Callable[[Any], Status] | None
    labels: Mapping[str, Any]
    reader: Reader  # of its surroundings
    stand_in: Callable[..., Any] | None = None
    source: Any = None  # what tells two tools of one name apart
    function: Any = None  # the user's own code, where that is known
    run: Any = None  # makes a call from its arguments alone
    needs: tuple[str, ...] = ()  # the injected values that `run` takes
    adapted: bool = False  # `source` is not a function of the tool's arguments
    dispatched: bool = False
    arranges: bool = False
    returns: Callable[[], Any] = lambda: ...
    content: Callable[[Any], Any] = lambda result: result  # the part that faults hit
    with_content: Callable[[Any, Any], Any] = lambda result, content: content
    parameters: frozenset[str] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    current: set[str | None] = field(default_factory=lambda: {None})  # unedited code, by id
    _code_id: str | None = None

    @property
    def code(self) -> Code | None:
        return self.reader.code

    @property
    def code_id(self) -> str | None:
        """Not a `cached_property`, whose one lock on Python 3.11 would cross the reader's."""
        self._code_id = self._code_id or (code_id(self.code) if self.code else None)
        return self._code_id

    @functools.cached_property
    def runs_alone(self) -> bool:
        """Whether it may write, if only to its own object, so that no call should overlap it."""
        code = getattr(getattr(self.function, "__func__", None), "__code__", None)
        if self.writes is not False or code is None:
            return self.writes is not False
        stores = any(
            each.opname in ("STORE_ATTR", "STORE_SUBSCR") for each in dis.get_instructions(code)
        )
        return stores or not _MUTATORS.isdisjoint(code.co_names)

    def matched(self, args: Any) -> Any:
        """The part of a call's stored arguments that it is matched by."""
        args = ignore.without(args, self.ignored) if self.ignored else args
        return self.volatile.masked(args) if self.volatile else args

    def with_defaults(self, args: Any) -> Any:
        """Stored arguments, with the plain default of each parameter that was added since."""
        added = {k: v for k, v in self.defaults.items() if k not in args and plain_json(v)}
        return args | ignore.without(added, self.ignored)

    def is_external(self, line: Line) -> bool:
        """Whether a recorded call of this tool must never be run again."""
        can_repeat = (self.repeatable and line.reach) or self.exchanges_of(line)
        return self.external or (line.effect == "external" and not can_repeat)

    def exchanges_of(self, line: Line) -> Raw:
        """What answers its requests when a recorded call is run again."""
        return line.requests if self.records_http else ABSENT


class PendingCall(msgspec.Struct, eq=False):
    """One call on its way through the sandbox."""

    tool: Tool
    fn: Callable[..., Any]
    kind: Kind
    positional: tuple[Any, ...]
    keywords: dict[str, Any]
    args: dict[str, Any]  # by name, ignored ones too
    injected: Mapping[str, Any] | None = None
    context: Mapping[str, Any] = _NOTHING  # the user's own part of what is injected
    as_sent: dict[str, Any] | None = None  # the arguments as format 1 had them
    with_data: dict[str, Any] | None = None  # and as format 2 had a partial's
    again: bool = False  # it is only being run again, to catch up or to verify
    reads: bool | None = None  # whether its recording shows that its reach changes nothing

    # Filled in as the call goes.
    entry: Entry | None = None
    raw: bytes = b""  # the arguments as stored, secrets and all; empty if they can't be
    redacted: bytes = b""
    vary: bytes = b""
    key: bytes = b""
    ticket: "Ticket | None" = None
    seed: bytes = b""  # what its generated ids come from
    depth: int = 0  # how many writes came before it
    placed: "tuple[PendingCall | None, int] | None" = None  # what it was last told to `follow`
    real: "Real | None" = None  # once its tool has been run
    write: bool = False
    moment: Moment | None = None  # its surroundings, where it may be run later
    stored: Stored | None = None  # the outcome that the agent is given
    injections: Sequence[Injection] = ()  # into its requests
    under: str = ""  # the same, as its line has them
    exchanges: Raw = ABSENT  # of its recording, which answer its requests
    inside: Inside | None = None

    @property
    def stream(self) -> bool:
        return "stream" in self.kind

    @property
    def only_reads(self) -> bool:
        """Whether the user has said that what it does outside changes nothing."""
        return self.tool.writes is False and not self.write if self.reads is None else self.reads

    def noted(self) -> Inside:
        self.inside = self.inside or Inside()
        return self.inside

    def all_args(self) -> dict[str, Any]:
        return {**(self.injected or {}), **self.args}

    def left_out(self) -> list[Any]:
        """The ignored and injected values."""
        dropped = list((self.injected or {}).values())
        if self.tool.ignored:
            ignore.without(self.args, self.tool.ignored, dropped)
        return dropped

    def follow(self, write: "PendingCall | None", repeat: int) -> None:
        """Take its place after the run's last write."""
        name = b"%b %b %d" % (ascii(self.tool.name).encode(), self.key, repeat)
        self.seed = hashlib.sha256((write.seed if write else b"") + name).digest()
        self.depth, self.placed = write.depth + 1 if write else 0, (write, repeat)

    def supplied(self) -> dict[str, Any]:
        """The ignored and injected values by name, which another call could be made with."""
        kept = ignore.without(self.args, self.tool.ignored)
        return {name: value for name, value in self.all_args().items() if name not in kept}

    def for_later(self) -> "PendingCall":
        """A copy that the agent can't change by reusing its arguments."""
        later = msgspec.structs.replace(self, again=True, ticket=None, real=None, inside=None)
        shared = {id(value): value for value in self.left_out()}  # a context is not ours to copy
        with suppress(TypeError, copy.Error):
            later.positional, later.keywords, later.args = copy.deepcopy(
                (self.positional, self.keywords, self.args), shared
            )
        return later

    def respread(self) -> None:
        """Have the real tool get `args`, once they were changed."""
        if self.injected is not None:
            self.positional = self.args, dict(self.injected)
        elif self.tool.dispatched:
            self.positional, self.keywords = unbind_dispatched(self.tool.name, self.fn, self.args)
        else:
            self.positional, self.keywords = unbind(signature_of(self.fn), self.args)


class WrapOptions(TypedDict, total=False):
    writes: Names | None
    external: Names
    repeatable: Names
    record_http: Names
    ignore: Names | Mapping[str, Names]
    volatile: str | re.Pattern[str] | Iterable[str | re.Pattern[str]]
    vary: Callable[[Call], Any] | None
    passthrough: Names
    stand_ins: Mapping[str, Callable[..., Any]] | None
    status: Callable[[Any], Status] | None
    labels: Mapping[str, Mapping[str, Any]] | None


class Options:
    """The options of one `wrap`, `patch` or `wrap_dispatcher`, after the sandbox's own `ignore`."""

    def __init__(self, ignore_all: Ignore = (), /, **given: Unpack[WrapOptions]) -> None:
        if unknown := given.keys() - WrapOptions.__annotations__:
            known = ", ".join(WrapOptions.__annotations__)
            raise TypeError(f"{min(unknown)}= is no option for tools. They are: {known}.")
        writes = given.get("writes")
        self.writes = None if writes is None else _names("writes", writes)
        self.external = _names("external", given.get("external", ()))
        self.passthrough = _names("passthrough", given.get("passthrough", ()))
        self.repeatable = _names("repeatable", given.get("repeatable", ()))
        self.record_http = _names("record_http", given.get("record_http", ()))
        self.volatile = Volatile(volatile) if (volatile := given.get("volatile")) else None
        self.stand_ins = given.get("stand_ins") or {}
        if not (
            isinstance(self.stand_ins, Mapping) and all(map(callable, self.stand_ins.values()))
        ):
            raise TypeError('stand_ins takes a function for each tool: {"email": fake_email}.')
        self.ignore = ignored_by_tool(given.get("ignore", ()))
        self._ignore_all = ignored_by_tool(ignore_all)
        self.vary, self.status = given.get("vary"), given.get("status")
        self.labels = dict(given.get("labels") or {})
        if not all(isinstance(value, Mapping) for value in self.labels.values()):
            raise TypeError('labels takes a dict for each tool: {"find": {"tier": "fallback"}}.')

    def tool(
        self,
        name: str,
        surroundings: Surroundings,
        *,
        read_only: bool | None = None,
        status: Callable[[Any], Status] | None = None,
        **known: Any,
    ) -> Tool:
        """The user's own options come before what a framework says of the tool."""
        stand_in = next((fn for tool, fn in self.stand_ins.items() if matches(name, tool)), None)
        external = matches(name, *self.external) and not stand_in
        passthrough = matches(name, *self.passthrough) or bool(stand_in)
        repeatable = matches(name, *self.repeatable)
        writes = None if read_only is None else not read_only
        if self.writes is not None or external:
            writes = external or matches(name, *self.writes or ())
        if passthrough and not stand_in and (external or name in (self.writes or ())):
            raise SandboxError(
                f"{name} is named in both {'external' if external else 'writes'}= and "
                "passthrough=. A passthrough tool always runs, even in replay, and is not "
                "recorded. Keep one."
            )
        records_http = matches(name, *self.record_http) and not passthrough
        if external and (repeatable or records_http):
            other = "repeatable" if repeatable else "record_http"
            raise SandboxError(f"{name} is named in both external= and {other}=. Keep one.")
        by_tool = (*self._ignore_all.items(), *self.ignore.items())
        ignored = (names for tool, names in by_tool if names and matches(name, tool))
        labels = (labels for tool, labels in self.labels.items() if matches(name, tool))
        paths = ignore.paths(itertools.chain(*ignored))
        function = None if passthrough else known.get("function")
        return Tool(
            reader=surroundings.add(function, paths, name if known.get("dispatched") else None),
            name=name,
            writes=False if passthrough else writes,
            external=external,
            repeatable=repeatable,
            passthrough=passthrough,
            records_http=records_http,
            volatile=self.volatile,
            stand_in=stand_in,
            ignored=paths,
            vary=self.vary,
            status=self.status or status,
            labels={key: value for group in labels for key, value in group.items()},
            **known,
        )


class Dispatcher(NamedTuple):
    options: Options
    make: Callable[[str], Tool]


class Registry:
    """One sandbox's tools, by name. A dispatcher's are made when first named."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self.tools: dict[str, Tool] = {}
        self.dispatchers: list[Dispatcher] = []
        self.arranging: dict[str, Tool] = {}
        self.unchecked: list[Options] = []

    def add(self, tool: Tool) -> Tool:
        known = self.tools.setdefault(tool.name, tool)
        if not _same(known.source, tool.source):
            fix = 'Wrap a dict to name them apart: box.wrap({"name": tool}).'
            raise SandboxError(
                f"Two different tools are named {tool.name!r}, so one could get the other's "
                f"answers. {'Rename one.' if tool.adapted else fix}"
            )
        if _declaration(known) != _declaration(tool):
            raise SandboxError(
                f"{tool.name} is wrapped twice with different options, such as writes= or "
                "ignore=. Give both the same."
            )
        return tool

    def check_names(self) -> None:
        """A misspelled write would pass for a read, and replay would be wrong in silence.

        This waits for the next call, as several wraps may share one list of writes.
        """
        reads = [tool.name for tool in self.tools.values() if not tool.writes]
        declared = (
            name for o in self.unchecked for name in (*(o.writes or ()), *o.external, *o.stand_ins)
        )
        for pattern in dict.fromkeys(declared):
            # A dotted name is a member's tool, which is wrapped only when it is reached.
            if "." in pattern or any(matches(name, pattern) for name in self.tools):
                continue
            stray = f"{pattern!r} is declared as a write or a stand-in, but matches no wrapped tool"
            alike = [name for name in reads if name[:1] == pattern[:1]]  # not get_x for set_x
            if close := get_close_matches(pattern, alike, 1, cutoff=0.8):
                raise SandboxError(f"{stray}. Did you mean {close[0]!r}? Correct or remove it.")
            warnings.warn(f"{stray}. Was it renamed?", SandboxWarning, stacklevel=1)
        for options in self.unchecked:
            self._warn_of_typos("passthrough", options.passthrough)
            self._warn_of_typos("repeatable", options.repeatable)
            self._warn_of_typos("record_http", options.record_http)
            self._warn_of_typos("ignore", options.ignore)
            self._warn_of_typos("labels", options.labels)
        self.unchecked.clear()

    def _warn_of_typos(self, option: str, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            known = pattern in self.tools or any(matches(name, pattern) for name in self.tools)
            if not known and (close := get_close_matches(pattern, self.tools, 1, cutoff=0.75)):
                message = (
                    f"{option}= names {pattern!r}, which is no wrapped tool. Is it {close[0]!r}?"
                )
                warnings.warn(message, SandboxWarning, stacklevel=1)

    def for_line(self, line: Line) -> Tool | None:
        """The tool that would run a recorded call again."""
        if line.tool.startswith(ARRANGE):
            if line.tool not in self.arranging and (
                fn := self.tools.get(line.tool[len(ARRANGE) :])
            ):
                self.arranging[line.tool] = replace(fn, name=line.tool, writes=True, arranges=True)
            return self.arranging.get(line.tool)
        if line.tool not in self.tools and len(self.dispatchers) == 1:
            return self.dispatchers[0].make(line.tool)
        return self.tools.get(line.tool)

    def declared(self, name: str) -> Tool | None:
        """What this run says of a recorded tool, which it may not have called."""
        if name not in self.tools and len(self.dispatchers) == 1:
            return self.dispatchers[0].options.tool(name, self._surroundings)
        return self.tools.get(name)


def fixed_keywords(fn: Any) -> tuple[set[str], set[str]]:
    """A partial's keywords that are no arguments, and count only as the tool's surroundings.

    The first say only where it works, or that it was given no client. The others hold data.
    """
    if not isinstance(fn, functools.partial):
        return set(), set()
    # A credential stays, to be redacted and to match a dummy.
    given = {name: value for name, value in fn.keywords.items() if not test_for(name)}
    places = {
        name
        for name, value in given.items()
        if value is None
        or isinstance(value, PurePath)
        or (
            type(value) in (str, int)
            and _INCIDENTAL.fullmatch(f"{name}={value}")
            and not is_credential(name, value)
        )
    }
    return places, {name for name, value in given.items() if not is_scalar(value)} - places


def _declaration(tool: Tool) -> tuple[object, ...]:
    return tool.writes, tool.external, tool.passthrough, set(tool.ignored), tool.volatile


def ignored_by_tool(given: Ignore) -> dict[str, tuple[str, ...]]:
    by_tool = given if isinstance(given, Mapping) else {"*": given}
    return {tool: _names("ignore", names) for tool, names in by_tool.items()}


def _names(option: str, names: Any) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, Iterable) and type(names) is not str else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f'{option} takes names or globs, such as ["pay", "add_*"]; got {names!r}.')
    return listed


def _same(ours: Any, theirs: Any, depth: int = 5) -> bool:
    """Whether two tools do the same, as when `make_tools(db)` is called twice."""
    if ours is theirs:
        return True
    if type(ours) is not type(theirs):
        return False
    if inspect.isfunction(ours) or isinstance(ours, functools.partial):
        parts = _parts(ours), _parts(theirs)
        return len(parts[0]) == len(parts[1]) and (
            depth == 0 or all(_same(a, b, depth - 1) for a, b in zip(*parts, strict=True))
        )
    with suppress(TypeError):  # two equal mutable things may still part ways
        return hash(ours) == hash(theirs) and bool(ours == theirs)
    return False


def _parts(fn: Any) -> list[Any]:
    if isinstance(fn, functools.partial):
        return [fn.func, *fn.args, *itertools.chain(*fn.keywords.items())]
    closed_over = inspect.getclosurevars(fn).nonlocals.values()
    return [
        fn.__code__,
        *(fn.__defaults__ or ()),
        *(fn.__kwdefaults__ or {}).values(),
        *closed_over,
    ]

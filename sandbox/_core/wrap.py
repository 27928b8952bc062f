"""Finding the tools in whatever shape they come, and giving back that shape, wrapped."""

import copy
import functools
import inspect
import itertools
import json
import logging
import re
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sized,
)
from contextlib import AbstractContextManager, ExitStack, aclosing, contextmanager, suppress
from difflib import get_close_matches
from typing import Any, cast

from sandbox import _adapters
from sandbox._adapters import adapter_for, is_tool
from sandbox._calls import Outcome, matches
from sandbox._core.call import Pipeline
from sandbox._core.real import adrive, drive
from sandbox._core.tools import Dispatcher, Options, PendingCall, Tool, fixed_keywords
from sandbox._errors import SandboxError
from sandbox._inspect import signatures
from sandbox._inspect.attributes import members_of
from sandbox._inspect.project import is_projects
from sandbox._inspect.signatures import Kind, annotations_of, function_of, signature_of
from sandbox._protocols import Args, Failed, extras_of
from sandbox._watch.hooks import current
from sandbox._watch.snapshot import SCALARS

__tracebackhide__ = True  # pytest shows the user's frames and the message, not ours

_DESCRIBES = re.compile(
    r"\w*(schema|_spec|definition)|spec|describe|model_\w+|(to_|as_)?(dict|json)"
)

Function = Callable[..., Any]
Patch = Callable[[], AbstractContextManager[None]]
# For a call made from inside a real tool, it gives the function, which then runs directly.
Start = Callable[[tuple[Any, ...], dict[str, Any]], PendingCall | Function]


class Router:
    """`function` and `dispatcher` serve plain callables; the rest is what adapters use."""

    def __init__(self, pipeline: Pipeline, options: Options, admit: Callable[[Tool], Tool]) -> None:
        self.tools: dict[str, Tool] = {}
        self._pipeline = pipeline
        self._options = options
        self._admit = admit

    def function(self, name: str, fn: Any, *, arranges: bool = False) -> Any:
        pipeline = self._pipeline
        fn = self.unwrapped(fn)
        signature, kind = signatures.signature_of(fn), signatures.kind_of(fn)
        pipeline.keys.coder.learn_from(fn)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        places, data = fixed_keywords(fn)
        fixed = places | data
        tool = self._options.tool(
            name,
            self._pipeline.surroundings,
            source=fn,
            function=fn,
            run=fn,
            arranges=arranges,
            returns=lambda: signatures.hints_of(fn).get("return", ...),
            defaults={k: v for k, v in signatures.defaults_of(signature).items() if k not in data},
            parameters=None if takes_any else frozenset(signature.parameters),
        )
        self.tools[name] = self._admit(tool)
        bind = None  # until it is called, as most of a test's tools never are
        is_inner, real = (
            pipeline.runner.is_inner,
            _of_kind(tool.stand_in, kind) if tool.stand_in else fn,
        )

        def start(positional: tuple[Any, ...], keywords: dict[str, Any]) -> PendingCall | Function:
            nonlocal bind
            if current.get() and is_inner(tool):
                return real
            bind = bind or signatures.make_binder(name, fn, pipeline.keys.is_storable)
            try:
                args = bind(*positional, **keywords)
            except TypeError as error:
                pipeline.wrong_call(tool, keywords, error)
                raise
            call = PendingCall(tool, real, kind, positional, keywords, args)
            if fixed:
                call.as_sent, call.args = args, _less(args, fixed - keywords.keys())
                call.with_data = _less(args, places - keywords.keys()) if data else None
            return call

        return self._marked(make_wrapper(pipeline, fn, kind, start, name), fn)

    def dispatcher(self, fn: Any) -> Any:
        fn = self.unwrapped(fn)
        pipeline, kind = self._pipeline, signatures.kind_of(fn)
        label = getattr(fn, "__name__", "dispatch")
        bind = signatures.make_binder(label, fn, pipeline.keys.is_storable)
        split = _splitter(fn)
        pipeline.registry.dispatchers.append(
            Dispatcher(self._options, lambda name: self._tool(name, fn))
        )

        def start(positional: tuple[Any, ...], keywords: dict[str, Any]) -> PendingCall | Function:
            name, args = split(bind(*positional, **keywords))
            tool, real = self._tool(name, fn), fn
            if tool.stand_in:
                real = _of_kind(_standing_in(tool, args, {}), kind)
            if pipeline.runner.is_inner(tool):
                return cast(Function, real)
            return PendingCall(tool, real, kind, positional, keywords, args)

        return self._marked(make_wrapper(pipeline, fn, kind, start, label), fn)

    def declare(
        self,
        name: str,
        *,
        needs: Iterable[str] = (),
        parameters: Iterable[str] | None = None,
        returns: Any = ...,
        **known: Any,
    ) -> None:
        self._pipeline.keys.coder.learn(returns)
        tool = self._options.tool(
            name,
            self._pipeline.surroundings,
            needs=tuple(needs),
            parameters=None if parameters is None else frozenset(parameters),
            returns=lambda: returns,
            adapted=True,
            **{key: value for key, value in known.items() if value is not None},
        )
        self.tools[name] = self._admit(tool)

    def check_read(self, holder: object, name: str) -> None:
        """Stop the reading of an attribute that a replayed call has left behind."""
        path = self._pipeline.path
        stale = {attribute: tool for attribute, tool in path.stale.items() if tool in self.tools}
        if isinstance(inspect.getattr_static(holder, name, None), property):
            stale |= dict.fromkeys([name], next(iter(stale.values()), ""))  # it may read any
        if tool := stale.get(name):
            raise self._pipeline.stop(
                SandboxError(
                    f"{name} can't be read, since {tool} was replayed and the real call changes "
                    f"this {type(holder).__name__}. Read it through a method, which is recorded; "
                    "or call box.catch_up() first; or, if it only counts calls, pass "
                    f'ignore=["self.{name}"] to wrap.'
                )
            )

    def check_world_read(self, holder: object, name: str) -> None:
        """Stop the reading of a world's own data while replayed writes have left it behind."""
        path = self._pipeline.path
        holds = extras_of(path.world).holds
        if path.is_behind and holds(holder) and not self._pipeline.runner.in_tool():
            raise self._pipeline.stop(
                SandboxError(
                    f"{name} can't be read, since this {type(holder).__name__} is the world's and "
                    "writes to it were replayed. Read it through a method, which is recorded, or "
                    "call box.catch_up() first."
                )
            )

    def is_data(self, value: object) -> bool:
        """Whether an attribute is a value or the world, and not a client that has tools."""
        is_plain = isinstance(value, Sized | logging.Logger)
        return (
            is_plain
            or hasattr(type(value), "fingerprint")
            or self._pipeline.keys.is_storable(value)
        )

    def report(self, error: SandboxError) -> SandboxError:
        return self._pipeline.stop(error)

    def check_names(self) -> None:
        self._pipeline.registry.unchecked.append(self._options)

    def call(
        self,
        name: str,
        run: Callable[[Args, Args], Any],
        args: Args,
        injected: Mapping[str, Any],
        failed: Failed | None = None,
        *,
        contexts: Mapping[str, Any] | None = None,
        as_sent: Args | None = None,
    ) -> Any:
        call = self._pending(name, run, "sync", args, injected)
        if self._pipeline.runner.is_inner(call.tool):
            return call.fn(*call.positional)
        call.context, call.as_sent = contexts or {}, as_sent
        return deliver(outcome_of(self._pipeline, call), failed)

    async def acall(
        self,
        name: str,
        run: Callable[[Args, Args], Awaitable[Any]],
        args: Args,
        injected: Mapping[str, Any],
        failed: Failed | None = None,
        *,
        contexts: Mapping[str, Any] | None = None,
        as_sent: Args | None = None,
    ) -> Any:
        call = self._pending(name, run, "async", args, injected)
        if self._pipeline.runner.is_inner(call.tool):
            return await call.fn(*call.positional)
        call.context, call.as_sent = contexts or {}, as_sent
        return deliver(await aoutcome_of(self._pipeline, call), failed)

    def _pending(
        self, name: str, run: Any, kind: Kind, args: Args, injected: Mapping[str, Any]
    ) -> PendingCall:
        tool = self._tool(name)
        if tool.stand_in:
            run = _of_kind(_standing_in(tool, args, injected), kind)
        return PendingCall(tool, run, kind, (args, dict(injected)), {}, args, injected)

    def _tool(self, name: str, dispatcher: object = None) -> Tool:
        """A tool that was not declared is made when it is first named."""
        if name not in self.tools:
            try:
                code: Args = dict.fromkeys(["source", "function", "run"], dispatcher)
                dispatched = dispatcher is not None
                tool = self._options.tool(
                    name, self._pipeline.surroundings, adapted=True, dispatched=dispatched, **code
                )
                self.tools[name] = self._admit(tool)
            except SandboxError as error:  # this is inside the agent's loop
                raise self._pipeline.stop(error) from None
        return self.tools[name]

    def _marked(self, wrapper: Any, fn: Any) -> Any:
        wrapper._sandboxed = (self._pipeline, wrapper, fn)
        return wrapper

    def unwrapped(self, fn: Any) -> Any:
        """Wrapping a patched tool must not put it through the sandbox twice."""
        mark = getattr(fn, "_sandboxed", None)
        ours = type(mark) is tuple and mark[0] is self._pipeline and mark[1] is fn
        return mark[2] if mark and ours else fn


def _less(args: Args, names: set[str]) -> Args:
    return {name: value for name, value in args.items() if name not in names}


def _standing_in(tool: Tool, args: Args, injected: Mapping[str, Any]) -> Function:
    """A stand-in for a tool that is not called as a plain function: it gets arguments by name."""
    fake = cast(Function, tool.stand_in)
    taken = signatures.signature_of(fake).parameters
    given = {name: value for name, value in injected.items() if name in taken}
    given |= {name: value for name, value in args.items() if not name.startswith("*")}

    async def later(*_: Any, **__: Any) -> Any:
        return tool.with_content(None, await fake(**given))

    if signatures.kind_of(fake) == "async":
        return later
    return lambda *_, **__: tool.with_content(None, fake(**given))


def _of_kind(fn: Function, kind: Kind) -> Function:
    """So that a plain function can stand in for an async tool or a stream."""
    own = signatures.kind_of(fn)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    def stream(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        yield from fn(*args, **kwargs)

    async def async_stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        for item in fn(*args, **kwargs):
            yield item

    if own == kind:
        return fn
    if "async" in own or kind == "sync":
        raise SandboxError(f"A stand-in that is {own} can't answer for a tool that is {kind}.")
    kinds: dict[str, Function] = {
        "async": asynchronous,
        "stream": stream,
        "async stream": async_stream,
    }
    return kinds[kind]


def _splitter(fn: Any) -> Callable[[Args], tuple[str, Args]]:
    """Tells a tool's name and arguments from a dispatcher's own, such as a context."""
    parameters = list(signatures.signature_of(fn).parameters.values())
    fixed = list(itertools.takewhile(lambda p: p.kind not in signatures.VARIADIC, parameters))
    if not fixed or len(parameters) < 2:
        raise SandboxError(
            f"wrap_dispatcher takes fn(name, args) or fn(name, **args), not {fn!r}. "
            "For a single tool, use wrap."
        )

    def split(bound: Args) -> tuple[str, Args]:
        name = bound.pop(fixed[0].name)
        name = str(getattr(name, "value", name))
        args = bound.pop(fixed[1].name, None) if len(fixed) > 1 else None
        if isinstance(args, str):  # as a model sends them
            with suppress(ValueError, RecursionError):
                args = json.loads(args)
        if not isinstance(args, Mapping):
            args = {} if args is None else {f"*{fixed[1].name}": args}
        return name, {**args, **{f"**{k}" if k in args else k: v for k, v in bound.items()}}

    return split


def outcome_of(pipeline: Pipeline, call: PendingCall) -> Outcome:
    begun = pipeline.begin(call)
    return begun if isinstance(begun, Outcome) else drive(begun, pipeline.keys.coder)


async def aoutcome_of(pipeline: Pipeline, call: PendingCall) -> Outcome:
    import asyncio  # slow to import, and sync users never need it

    loop = pipeline.runner.loop = asyncio._get_running_loop()  # None under trio
    begun = pipeline.begin(call)
    outcome = begun if isinstance(begun, Outcome) else await adrive(begun, pipeline.keys.coder)
    # After every async call, served or real, so that tasks interleave alike in every mode.
    if loop:
        await asyncio.sleep(0)
    pipeline.resumed(call)
    return outcome


def deliver(outcome: Outcome, failed: Failed | None = None) -> Any:
    if outcome.error is None:
        return outcome.result
    if failed and outcome.injected and isinstance(outcome.error, Exception):
        return failed(outcome.error)
    raise outcome.error


def make_wrapper(pipeline: Pipeline, fn: Any, kind: Kind, start: Start, name: str) -> Any:
    def sync(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(call := start(args, kwargs), PendingCall):
            return call(*args, **kwargs)
        if not isinstance(outcome := pipeline.begin(call), Outcome):
            outcome = drive(outcome, pipeline.keys.coder)
        return outcome.result if outcome.error is None else deliver(outcome)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(call := start(args, kwargs), PendingCall):
            return await call(*args, **kwargs)
        return deliver(await aoutcome_of(pipeline, call))

    def stream(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if not isinstance(call := start(args, kwargs), PendingCall):
            return (yield from call(*args, **kwargs))
        outcome = outcome_of(pipeline, call)
        yield from outcome.result or ()
        deliver(outcome)
        return outcome.returned

    async def async_stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if not isinstance(call := start(args, kwargs), PendingCall):
            async with aclosing(call(*args, **kwargs)) as items:
                async for item in items:
                    yield item
            return
        outcome = await aoutcome_of(pipeline, call)
        for item in outcome.result or ():
            yield item
        deliver(outcome)

    wrappers = {"sync": sync, "async": asynchronous, "stream": stream, "async stream": async_stream}
    return _dress(wrappers[kind], fn, name)


def _dress(wrapper: Any, fn: Any, name: str) -> Any:
    """Frameworks read a tool's schema from its name, docstring, signature and annotations."""
    if inspect.isroutine(fn):
        return functools.update_wrapper(wrapper, fn)
    function, signature = function_of(fn), signature_of(fn)
    functools.update_wrapper(wrapper, function, updated=())
    if fn.__doc__ and fn.__doc__ != functools.partial.__doc__:
        wrapper.__doc__ = fn.__doc__
    wrapper.__name__ = wrapper.__qualname__ = getattr(fn, "__name__", name)
    wrapper.__signature__ = signature
    shown = {*signature.parameters, "return"}
    annotations = annotations_of(function)
    wrapper.__annotations__ = {k: annotation for k, annotation in annotations.items() if k in shown}
    return wrapper


# The shapes that tools come in


def wrap(tools: Any, router: Router) -> Any:
    if adapter_for(tools) or callable(tools):
        return _wrap_one(tools, None, router)
    if isinstance(tools, Mapping):
        wrapped = {name: _wrap_one(tool, str(name), router) for name, tool in tools.items()}
        if not isinstance(tools, dict):
            return wrapped
        same_kind = copy.copy(tools)
        same_kind.update(wrapped)
        return same_kind
    if type(tools) in (list, tuple, set, frozenset):
        return type(tools)(_wrap_one(tool, None, router) for tool in tools)
    plain_data = type(tools).__module__ == "builtins" and not inspect.ismodule(tools)
    if plain_data or not (any(_public_tools(tools)) or _has_members(tools, router)):
        raise _refusal(tools)
    return _Proxy(tools, router, "")


def _has_members(holder: object, router: Router) -> bool:
    """Whether it is a client whose tools all lie one level down, as in `client.refunds.create`."""
    members = (v for k, v in dict(getattr(holder, "__dict__", {})).items() if not k.startswith("_"))
    return any(_is_member(member, router) and any(_public_tools(member)) for member in members)


def _is_member(value: object, router: Router) -> bool:
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    return not adapter_for(value) and (_has_own_methods(value) or not router.is_data(value))


def _has_own_methods(value: object) -> bool:
    """A dataclass can be stored as data, and still be a client."""
    if isinstance(value, (*SCALARS, tuple, list, dict)) or hasattr(type(value), "fingerprint"):
        return False
    members = members_of(filter(is_projects, type(value).__mro__))
    return any(inspect.isfunction(found) and not name.startswith("_") for name, found in members)


def patch_for(target: Any, patterns: tuple[str, ...], router: Router) -> Patch:
    """The block in which wrapped tools replace an agent's, dict's, module's or object's own."""
    if patch := _adapters.patch_for(target, patterns, router):
        if patterns:
            _select(patterns, list(router.tools), router.tools.__contains__, target)
        return patch
    if isinstance(target, MutableMapping):
        names = _select(patterns, list(target), target.__contains__, target)
        wrappers = {name: _wrap_one(target[name], name, router) for name in names}
    elif inspect.isclass(target):
        raise SandboxError(f"patch takes an instance of {target.__name__}, not the class itself.")
    else:
        exists = functools.partial(hasattr, target)
        names = _select(patterns, list(_public_tools(target)), exists, target)
        wrappers = {name: _wrap_one(getattr(target, name), name, router) for name in names}
    return functools.partial(_patched, target, wrappers)


@contextmanager
def _patched(target: Any, wrappers: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, wrapper in wrappers.items():
            if isinstance(target, MutableMapping):
                undo.callback(target.__setitem__, name, target[name])
                target[name] = wrapper
                continue
            # A method lives on the class, so undoing it means deleting our attribute.
            inherited = hasattr(target, "__dict__") and name not in vars(target)
            original = getattr(target, name)
            try:
                setattr(target, name, wrapper)
            except (AttributeError, ValueError) as error:
                raise SandboxError(f"Can't patch {name}: {error}. Use wrap instead.") from None
            if inherited and name in vars(target):
                undo.callback(delattr, target, name)
            else:
                undo.callback(setattr, target, name, original)
        yield


def _select(
    patterns: tuple[str, ...], public: list[str], exists: Callable[[str], bool], target: Any
) -> list[str]:
    names: list[str] = []
    for pattern in patterns or ("*",):
        found = [pattern] if exists(pattern) else [n for n in public if matches(n, pattern)]
        if not found:
            nearest = get_close_matches(pattern, public, 1, cutoff=0)
            hint = f"The nearest is {nearest[0]!r}." if nearest else "It has no tools at all."
            raise SandboxError(f"This {type(target).__name__} has no tool {pattern!r}. {hint}")
        names += found
    return list(dict.fromkeys(names))


def _wrap_one(tool: Any, name: str | None, router: Router) -> Any:
    if adapter := adapter_for(tool):
        return adapter(tool, router)
    if not callable(tool) or inspect.isclass(tool):
        raise _refusal(tool)
    tool = router.unwrapped(tool)
    wrapper = router.function(name := name or name_of(tool), tool)
    is_object = not (inspect.isroutine(tool) or isinstance(tool, functools.partial))
    if is_object and any(each == "name" or each.endswith("schema") for each in dir(tool)):
        return _ToolProxy(tool, router, name, wrapper)
    return wrapper


def name_of(tool: Any) -> str:
    while isinstance(tool, functools.partial) and not hasattr(tool, "__name__"):
        tool = tool.func
    name = getattr(tool, "__name__", None) or getattr(tool, "name", None)
    return name if isinstance(name, str) else type(tool).__name__


def _public_tools(holder: Any) -> Iterator[str]:
    """Looks without running properties. A module's tools are those that it defines or exports."""
    exported = getattr(holder, "__all__", None) if inspect.ismodule(holder) else None
    for name in exported or dir(holder):
        found = inspect.getattr_static(holder, name, None)
        if inspect.ismemberdescriptor(found):
            found = getattr(holder, name, None)
        if name.startswith("_") or inspect.isclass(found):
            continue
        if adapter_for(found):
            if is_tool(found):  # and not a model or an agent that is kept beside the tools
                yield name
        elif callable(found) or isinstance(found, classmethod | functools.partialmethod):
            home = getattr(found, "__module__", None)
            if exported or not inspect.ismodule(holder) or home in (holder.__name__, "functools"):
                yield name


def _refusal(tool: Any) -> SandboxError:
    kind = f"the class {tool.__name__}" if inspect.isclass(tool) else f"a {type(tool).__name__}"
    return SandboxError(
        f"Can't wrap {kind}: it is not a tool that tool-sandbox understands. Pass functions (one, "
        "a list or a dict), an object whose public methods are the tools, or a supported "
        "framework's tools. For a registry with one entry point, use wrap_dispatcher."
    )


class _Proxy:
    """The object with its public methods wrapped, and theirs in turn on its members."""

    def __init__(self, target: Any, router: Router, prefix: str) -> None:
        names = _public_tools(target)
        tools = {name: _wrap_one(getattr(target, name), prefix + name, router) for name in names}
        vars(self).update(
            tools, _Proxy__target=target, _Proxy__router=router, _Proxy__prefix=prefix
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__target)

    def __getattr__(self, name: str) -> Any:
        target = vars(self).get("_Proxy__target")
        if name.startswith("__"):
            return getattr(target, name)
        self.__router.check_read(target, name)
        value = getattr(target, name)
        router, path = self.__router, self.__prefix + name
        if name.startswith("_") or adapter_for(value):
            return value
        if callable(value) and not inspect.isclass(value) and not any(_public_tools(value)):
            return vars(self).setdefault(name, router.function(path, value))  # made on demand
        if _is_member(value, router):
            return vars(self).setdefault(name, _Proxy(value, router, f"{path}."))
        router.check_world_read(target, name)
        return value

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__target == other)

    def __hash__(self) -> int:
        return hash(self.__target)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__target, name, value)
        if isinstance(vars(self).get(name), _Proxy):
            del vars(self)[name]

    def __dir__(self) -> list[str]:
        return dir(self.__target)

    def __repr__(self) -> str:
        return f"<sandboxed {self.__target!r}>"


class _ToolProxy(_Proxy):
    """A callable object that describes itself. Its methods are wrapped, unless they do that."""

    def __init__(self, tool: Any, router: Router, name: str, wrapper: Any) -> None:
        vars(self).update(
            {each: getattr(wrapper, each) for each in functools.WRAPPER_ASSIGNMENTS},
            __signature__=wrapper.__signature__,
            _sandboxed=(wrapper._sandboxed[0], self, tool),
            _ToolProxy__wrapper=wrapper,
            _Proxy__target=tool,
            _Proxy__router=router,
            _Proxy__prefix=f"{name}.",
        )

    __call__ = property(lambda self: self.__wrapper)  # so that it is async if the tool is

    def __getattr__(self, name: str) -> Any:
        if _DESCRIBES.fullmatch(name):
            return getattr(vars(self).get("_Proxy__target"), name)
        return super().__getattr__(name)

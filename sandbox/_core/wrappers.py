"""Wrappers of the same kind as their tool, which send each call down one sandbox's pipeline."""

import functools
import inspect
import itertools
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Mapping, Sized
from contextlib import aclosing, suppress
from typing import Any, cast

from sandbox._calls import Outcome, Status
from sandbox._core.pipeline import NOT_TAKEN, Pipeline
from sandbox._core.registry import Dispatcher, Options, Tool, incidentals, storable
from sandbox._core.run_tool import PendingCall, adrive, drive
from sandbox._errors import SandboxError, UnstorableValue
from sandbox._inspect import signatures
from sandbox._inspect.signatures import Kind, annotations_of, function_of, signature_of
from sandbox._protocols import Args, Failed

__tracebackhide__ = True  # pytest shows the user's frames and the message, not ours

Real = Callable[..., Any]
# For a call made from inside a real tool, it gives the function, which then runs directly.
Start = Callable[[tuple[Any, ...], dict[str, Any]], PendingCall | Real]


class Router:
    """`function` and `dispatcher` serve plain callables; the rest is what adapters use."""

    def __init__(self, pipeline: Pipeline, options: Options, admit: Callable[[Tool], Tool]) -> None:
        self.tools: dict[str, Tool] = {}
        self._pipeline = pipeline
        self._options = options
        self._admit = admit

    def function(self, name: str, fn: Any, *, arranges: bool = False) -> Any:
        pipeline = self._pipeline
        fn = self._unwrapped(fn)
        signature, kind = signatures.signature_of(fn), signatures.kind_of(fn)
        hints = signatures.hints_of(fn)
        for annotation in hints.values():
            pipeline.coder.learn(annotation)
        tool = self._options.tool(name)
        tool.source = tool.function = tool.run = fn
        tool.returns, tool.arranges = functools.partial(hints.get, "return", ...), arranges
        tool.defaults = signatures.defaults_of(signature)
        if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            tool.parameters = frozenset(signature.parameters)
        self.tools[name] = self._admit(tool)
        bind = signatures.make_binder(name, fn, functools.partial(storable, pipeline.coder))
        fixed = incidentals(fn)
        is_inner, real = pipeline.runner.is_inner, _of_kind(tool.stand_in or fn, kind)

        def start(positional: tuple[Any, ...], keywords: dict[str, Any]) -> PendingCall | Real:
            if is_inner(tool):
                return real
            try:
                args = bind(*positional, **keywords)
            except TypeError as error:
                pipeline.wrong_call(tool, keywords, error)
                raise
            call = PendingCall(tool, real, kind, positional, keywords, args)
            if fixed:
                call.args = {k: v for k, v in args.items() if k in keywords or k not in fixed}
                call.as_sent = self._as_stored(args)
            return call

        return self._marked(make_wrapper(pipeline, fn, kind, start, name), fn)

    def dispatcher(self, fn: Any) -> Any:
        fn = self._unwrapped(fn)
        pipeline, kind = self._pipeline, signatures.kind_of(fn)
        label = getattr(fn, "__name__", "dispatch")
        bind = signatures.make_binder(label, fn, functools.partial(storable, pipeline.coder))
        split = _splitter(fn)
        pipeline.registry.dispatchers.append(
            Dispatcher(self._options, lambda name: self._tool(name, fn))
        )

        def start(positional: tuple[Any, ...], keywords: dict[str, Any]) -> PendingCall | Real:
            name, args = split(bind(*positional, **keywords))
            tool, real = self._tool(name, fn), fn
            if tool.stand_in:
                real = _of_kind(_standing_in(tool, args, {}), kind)
            if pipeline.runner.is_inner(tool):
                return cast(Real, real)
            return PendingCall(tool, real, kind, positional, keywords, args)

        return self._marked(make_wrapper(pipeline, fn, kind, start, label), fn)

    def declare(
        self,
        name: str,
        *,
        source: object = None,
        function: object = None,
        run: Callable[[Args, Args], Any] | None = None,
        needs: Iterable[str] = (),
        parameters: Iterable[str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        returns: Any = ...,
        status: Callable[[Any], Status] | None = None,
        read_only: bool | None = None,
        content: Callable[[Any], Any] | None = None,
        with_content: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        tool = self._options.tool(name, read_only)
        tool.source, tool.status, tool.returns = source, tool.status or status, lambda: returns
        tool.function, tool.run, tool.needs, tool.adapted = function, run, tuple(needs), True
        tool.parameters = None if parameters is None else frozenset(parameters)
        tool.defaults = defaults or {}
        if content and with_content:
            tool.content, tool.with_content = content, with_content
        self._pipeline.coder.learn(returns)
        self.tools[name] = self._admit(tool)

    def check_read(self, holder: object, name: str) -> None:
        """Stop the reading of an attribute that a replayed call has left behind."""
        tracker = self._pipeline.tracker
        stale = {attribute: tool for attribute, tool in tracker.stale.items() if tool in self.tools}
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
        tracker = self._pipeline.tracker
        holds = getattr(tracker.world, "_holds", lambda value: value is tracker.world)
        if tracker.is_behind and holds(holder) and not self._pipeline.runner.in_tool():
            raise self._pipeline.stop(
                SandboxError(
                    f"{name} can't be read, since this {type(holder).__name__} is the world's and "
                    "writes to it were replayed. Read it through a method, which is recorded, or "
                    "call box.catch_up() first."
                )
            )

    def is_data(self, value: object) -> bool:
        """Whether an attribute is a value or the world, and not a client that has tools."""
        with suppress(UnstorableValue):
            self._pipeline.coder.encode(value)
            return True
        return hasattr(type(value), "fingerprint") or isinstance(value, Sized | logging.Logger)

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
        call.context, call.as_sent = contexts or {}, as_sent and self._as_stored(as_sent)
        return _deliver(outcome_of(self._pipeline, call), failed)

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
        call.context, call.as_sent = contexts or {}, as_sent and self._as_stored(as_sent)
        return _deliver(await aoutcome_of(self._pipeline, call), failed)

    def _as_stored(self, args: Args) -> Args | None:
        with suppress(UnstorableValue):
            return cast(Args, self._pipeline.coder.encode(args))
        return None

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
                tool = self._options.tool(name)
                tool.source = tool.function = tool.run = dispatcher
                tool.adapted, tool.dispatched = True, dispatcher is not None
                self.tools[name] = self._admit(tool)
            except SandboxError as error:  # this is inside the agent's loop
                raise self._pipeline.stop(error) from None
        return self.tools[name]

    def _marked(self, wrapper: Any, fn: Any) -> Any:
        wrapper._sandboxed = (self._pipeline, wrapper, fn)
        return wrapper

    def _unwrapped(self, fn: Any) -> Any:
        """Wrapping a patched tool must not put it through the sandbox twice."""
        mark = getattr(fn, "_sandboxed", None)
        ours = type(mark) is tuple and mark[0] is self._pipeline and mark[1] is fn
        return mark[2] if mark and ours else fn


def _standing_in(tool: Tool, args: Args, injected: Mapping[str, Any]) -> Real:
    """A stand-in for a tool that is not called as a plain function: it gets arguments by name."""
    fake = cast(Real, tool.stand_in)
    taken = signatures.signature_of(fake).parameters
    given = {name: value for name, value in injected.items() if name in taken}
    given |= {name: value for name, value in args.items() if not name.startswith("*")}

    async def later(*_: Any, **__: Any) -> Any:
        return tool.with_content(None, await fake(**given))

    if signatures.kind_of(fake) == "async":
        return later
    return lambda *_, **__: tool.with_content(None, fake(**given))


def _of_kind(fn: Real, kind: Kind) -> Real:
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
    kinds: dict[str, Real] = {"async": asynchronous, "stream": stream, "async stream": async_stream}
    return kinds[kind]


def _deliver(outcome: Outcome, failed: Failed | None) -> Any:
    if failed and outcome.injected and isinstance(outcome.error, Exception):
        return failed(outcome.error)
    return deliver(outcome)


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
    return begun if isinstance(begun, Outcome) else drive(begun, pipeline.coder)


async def aoutcome_of(pipeline: Pipeline, call: PendingCall) -> Outcome:
    begun = pipeline.begin(call)
    outcome = begun if isinstance(begun, Outcome) else await adrive(begun, pipeline.coder)
    await _let_others_run(pipeline, call)
    return outcome


async def _let_others_run(pipeline: Pipeline, call: PendingCall) -> None:
    """After every async call, served or real, so that tasks interleave alike in every mode."""
    import asyncio  # slow to import, and sync users never need it

    if asyncio._get_running_loop():  # None under another event loop
        await asyncio.sleep(0)
    pipeline.ended(call)


def deliver(outcome: Outcome) -> Any:
    if outcome.error is not None:
        raise outcome.error
    return outcome.result


def make_wrapper(pipeline: Pipeline, fn: Any, kind: Kind, start: Start, name: str) -> Any:
    quick_read = pipeline.quick_read

    def sync(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(call := start(args, kwargs), PendingCall):
            return call(*args, **kwargs)
        if (result := quick_read(call)) is not NOT_TAKEN:
            return result
        return deliver(outcome_of(pipeline, call))

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(call := start(args, kwargs), PendingCall):
            return await call(*args, **kwargs)
        if (result := quick_read(call)) is not NOT_TAKEN:
            await _let_others_run(pipeline, call)
            return result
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

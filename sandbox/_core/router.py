"""Binding tools to one sandbox, under the options of one `wrap`."""

import functools
import itertools
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from sandbox._calls import Outcome, Status
from sandbox._core import binding
from sandbox._core.attempt import Attempt
from sandbox._core.engine import Engine
from sandbox._core.registry import Options, Tool
from sandbox._core.shells import aoutcome_of, deliver, make_shell, outcome_of
from sandbox._errors import SandboxError
from sandbox._protocols import Args, Failed


class Router:
    """`function` and `dispatcher` serve plain callables; the rest is what adapters use."""

    def __init__(self, engine: Engine, options: Options, admit: Callable[[Tool], Tool]) -> None:
        self.tools: dict[str, Tool] = {}
        self._engine = engine
        self._options = options
        self._admit = admit

    def function(self, name: str, fn: Any) -> Any:
        engine = self._engine
        fn = self._unwrapped(fn)
        signature, kind = binding.signature_of(fn), binding.kind_of(fn)
        hints = binding.hints_of(fn)
        for annotation in hints.values():
            engine.coder.learn(annotation)
        tool = self._options.tool(name)
        tool.source = fn
        tool.returns = functools.partial(hints.get, "return", ...)
        tool.defaults = binding.defaults_of(signature)
        if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            tool.parameters = frozenset(signature.parameters)
        self.tools[name] = self._admit(tool)
        bind = binding.make_binder(name, fn, engine.coder, signature)
        is_inner = engine.runner.is_inner

        def start(positional: tuple[Any, ...], keywords: dict[str, Any]) -> Attempt | None:
            if is_inner(tool):
                return None
            try:
                args = bind(*positional, **keywords)
            except TypeError as error:
                engine.wrong_call(tool, keywords, error)
                raise
            return Attempt(tool, fn, kind, positional, keywords, args)

        return self._marked(make_shell(engine, fn, kind, start, name), fn)

    def dispatcher(self, fn: Any) -> Any:
        fn = self._unwrapped(fn)
        engine, kind = self._engine, binding.kind_of(fn)
        label = getattr(fn, "__name__", "dispatch")
        bind = binding.make_binder(label, fn, engine.coder)
        split = _splitter(fn)
        engine.registry.dispatchers.append(self._options)

        def start(positional: tuple[Any, ...], keywords: dict[str, Any]) -> Attempt | None:
            name, args = split(bind(*positional, **keywords))
            tool = self._tool(name, source=fn)
            if engine.runner.is_inner(tool):
                return None
            return Attempt(tool, fn, kind, positional, keywords, args)

        return self._marked(make_shell(engine, fn, kind, start, label), fn)

    def declare(
        self,
        name: str,
        *,
        source: object = None,
        returns: Any = ...,
        status: Callable[[Any], Status] | None = None,
        read_only: bool | None = None,
        content: Callable[[Any], Any] | None = None,
        with_content: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        tool = self._options.tool(name, read_only)
        tool.source, tool.status, tool.returns = source, tool.status or status, lambda: returns
        tool.adapted = True
        if content and with_content:
            tool.content, tool.with_content = content, with_content
        self._engine.coder.learn(returns)
        self.tools[name] = self._admit(tool)

    def check_names(self) -> None:
        self._engine.registry.unchecked.append(self._options)

    def call(
        self,
        name: str,
        run: Callable[[Args, Args], Any],
        args: Args,
        injected: Mapping[str, Any],
        failed: Failed | None = None,
    ) -> Any:
        if (attempt := self._start(name, run, "sync", args, injected)) is None:
            return run(args, dict(injected))
        return _deliver(outcome_of(self._engine, attempt), failed)

    async def acall(
        self,
        name: str,
        run: Callable[[Args, Args], Awaitable[Any]],
        args: Args,
        injected: Mapping[str, Any],
        failed: Failed | None = None,
    ) -> Any:
        if (attempt := self._start(name, run, "async", args, injected)) is None:
            return await run(args, dict(injected))
        return _deliver(await aoutcome_of(self._engine, attempt), failed)

    def _start(
        self, name: str, run: Any, kind: binding.Kind, args: Args, injected: Mapping[str, Any]
    ) -> Attempt | None:
        tool = self._tool(name)
        if self._engine.runner.is_inner(tool):
            return None
        return Attempt(tool, run, kind, (args, dict(injected)), {}, args, injected)

    def _tool(self, name: str, source: object = None) -> Tool:
        if name not in self.tools:
            try:
                self.declare(name, source=source)
            except SandboxError as error:  # this is inside the agent's loop
                raise self._engine.report(error) from None
        return self.tools[name]

    def _marked(self, shell: Any, fn: Any) -> Any:
        shell._sandboxed = (self._engine, shell, fn)
        return shell

    def _unwrapped(self, fn: Any) -> Any:
        """Wrapping a patched tool must not put it through the sandbox twice."""
        mark = getattr(fn, "_sandboxed", None)
        ours = type(mark) is tuple and mark[0] is self._engine and mark[1] is fn
        return mark[2] if mark and ours else fn


def _deliver(outcome: Outcome, failed: Failed | None) -> Any:
    if failed and outcome.injected and isinstance(outcome.error, Exception):
        return failed(outcome.error)
    return deliver(outcome)


def _splitter(fn: Any) -> Callable[[Args], tuple[str, Args]]:
    """Tells a tool's name and arguments from a dispatcher's own, such as a context."""
    parameters = list(binding.signature_of(fn).parameters.values())
    fixed = list(itertools.takewhile(lambda p: p.kind not in binding.VARIADIC, parameters))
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

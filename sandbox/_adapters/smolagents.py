"""smolagents: a copy of the tool with a new `forward`. An agent reports whatever a tool raises."""

import copy
import functools
import inspect
from typing import Any, NoReturn

from smolagents import Tool  # type: ignore[import-untyped]

from sandbox._adapters._functions import bind, defaults_of, refuse_detours, returns_of
from sandbox._errors import SandboxError
from sandbox._protocols import Args, Router

_OUTPUT_TYPES = {"string": str, "array": list, "object": dict}


def wrap(tool: Any, router: Router) -> Any:
    refuse_detours(tool, ["__call__"], [Tool], "forward")
    # `@tool` gives its function a `self` that it does not take.
    parameters = inspect.signature(tool.forward).parameters.values()
    signature = inspect.Signature([p for p in parameters if p.name != "self"])
    defaults = defaults_of(signature, tool.inputs)
    returns = returns_of(tool.forward)
    router.declare(
        tool.name,
        source=inspect.unwrap(tool.forward),
        returns=_OUTPUT_TYPES.get(tool.output_type, ...) if returns is ... else returns,
    )

    @functools.wraps(tool.forward)
    def forward(*positional: Any, **keywords: Any) -> Any:
        bound = bind(signature, positional, keywords)

        def run(args: Args, injected: Args) -> Any:
            if not tool.is_initialized:
                tool.setup()
            return bound.call(tool.forward, args)

        return router.call(tool.name, run, defaults | bound.args, {})

    def to_dict() -> NoReturn:
        raise SandboxError(
            f"The wrapped {tool.name} can't be saved or sent to a remote executor, where its code "
            'would run outside the sandbox. Use executor_type="local".'
        )

    wrapped = copy.copy(tool)
    wrapped.forward, wrapped.to_dict = forward, to_dict
    wrapped.is_initialized = True  # `setup` loads models and connects, which replay has no use for
    return wrapped

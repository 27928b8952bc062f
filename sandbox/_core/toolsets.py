"""Finding the tools in whatever shape they come, and giving that shape back."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from difflib import get_close_matches
from typing import Any

from sandbox._adapters import adapter_for, is_tool
from sandbox._calls import matches
from sandbox._core.wrappers import Router
from sandbox._errors import SandboxError
from sandbox._inspect.project import is_projects
from sandbox._watch.snapshot import SCALARS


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
    members = (v for k, v in getattr(holder, "__dict__", {}).items() if not k.startswith("_"))
    return any(_is_member(member, router) and any(_public_tools(member)) for member in members)


def _is_member(value: object, router: Router) -> bool:
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    return not adapter_for(value) and (_has_own_methods(value) or not router.is_data(value))


def _has_own_methods(value: object) -> bool:
    """A dataclass can be stored as data, and still be a client."""
    if isinstance(value, (*SCALARS, tuple, list, dict)) or hasattr(type(value), "fingerprint"):
        return False
    members = (
        item for cls in type(value).__mro__ if is_projects(cls) for item in vars(cls).items()
    )
    return any(inspect.isfunction(found) and not name.startswith("_") for name, found in members)


def wrappers_for(target: Any, patterns: tuple[str, ...], router: Router) -> dict[str, Any]:
    """The wrapped tools that are to replace a dict's, module's or object's own."""
    if isinstance(target, MutableMapping):
        names = _select(patterns, list(target), target.__contains__, target)
        return {name: _wrap_one(target[name], name, router) for name in names}
    if inspect.isclass(target):
        raise SandboxError(f"patch takes an instance of {target.__name__}, not the class itself.")
    exists = functools.partial(hasattr, target)
    names = _select(patterns, list(_public_tools(target)), exists, target)
    return {name: _wrap_one(getattr(target, name), name, router) for name in names}


def patch(target: Any, wrappers: dict[str, Any], undo: ExitStack) -> None:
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
    return router.function(name or name_of(tool), tool)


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

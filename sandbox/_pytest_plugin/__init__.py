"""The pytest plugin: its options, and the `tool_sandbox` fixture with its marker.

Every pytest run loads it, so it imports the library only on first use.
"""

import inspect
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from sandbox._modes import HTTP_VARIABLE, MODE_VARIABLE, MODES
from sandbox._pytest_plugin import paths
from sandbox._pytest_plugin.host import PASSED, Host

if TYPE_CHECKING:
    from sandbox._core.sandbox import Sandbox, Session

__tracebackhide__ = True

_SESSION: pytest.StashKey["Session"] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tool-sandbox").addoption
    about = f"what sandboxes do with their cassettes (default: {MODE_VARIABLE}, else replay)"
    add("--sandbox-mode", choices=MODES, help=about)
    about = f"the same for their requests, with http=True (default: {HTTP_VARIABLE}, else the mode)"
    add("--sandbox-http", choices=MODES, help=about)
    about = "after a whole, passing run, drop the calls and cassettes that no test used"
    add("--sandbox-prune", action="store_true", help=about)


def pytest_configure(config: pytest.Config) -> None:
    marker = "sandbox(cassette=None, **options): arguments for this test's tool_sandbox"
    config.addinivalue_line("markers", marker)
    config.pluginmanager.register(host := Host(config))
    if config.getoption("--sandbox-prune"):
        from sandbox._pytest_plugin.pruning import Pruner

        config.pluginmanager.register(Pruner(config, host.facts))
    config.add_cleanup((patch := pytest.MonkeyPatch()).undo)
    patch.setattr("sandbox._modes.host", host.opened)
    # Through the environment they reach every Sandbox, in any fixture or child process.
    for option, variable in ("--sandbox-mode", MODE_VARIABLE), ("--sandbox-http", HTTP_VARIABLE):
        if mode := config.getoption(option):
            patch.setenv(variable, mode)


@pytest.fixture
def sandbox_options() -> dict[str, Any]:
    """Arguments for every `tool_sandbox`. Override it to set `world`, `now` or `ignore`."""
    return {}


@pytest.fixture
def tool_sandbox(
    request: pytest.FixtureRequest, sandbox_options: dict[str, Any]
) -> Iterator["Sandbox"]:
    """An open `Sandbox` on this test's cassette, `cassettes/<module>/<test>.jsonl`."""
    from sandbox._core.sandbox import Sandbox, session_of

    item, signature = request.node, inspect.signature(Sandbox)
    try:
        options = signature.bind(**sandbox_options).arguments
        for marker in reversed(list(item.iter_markers("sandbox"))):  # the nearest wins
            given = signature.bind(*marker.args, **marker.kwargs).arguments
            options |= {k: v for k, v in given.items() if k != "cassette" or v is not None}
    except TypeError as error:
        raise TypeError(
            f"The sandbox marker or sandbox_options {error}. They take: "
            f"{', '.join(signature.parameters)}. Options such as writes= go to wrap()."
        ) from None
    shared = options.pop("cassette", None)
    box = Sandbox(paths.root_of(item) / shared if shared else paths.own_cassette(item), **options)
    session = session_of(box)
    session.open(paths.name_of(item) if shared else None)
    passed: list[bool] = []
    item.stash[_SESSION], item.stash[PASSED] = session, passed
    yield box
    del item.stash[_SESSION]
    if passed and all(passed):
        session.close(None)
    else:
        session.abandon()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A swallowed miss fails the test here, while other fixtures may still use the sandbox."""
    failure = None
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        if session := item.stash.get(_SESSION, None):
            session.check(failure)

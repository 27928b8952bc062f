"""The pytest plugin: its options, and the `tool_sandbox` fixture with its marker.

Every pytest run loads it, so it imports the library only on first use.
"""

import inspect
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from sandbox._modes import HTTP_VARIABLE, MODE_VARIABLE, MODES
from sandbox._pytest_plugin import paths
from sandbox._pytest_plugin.host import Host

if TYPE_CHECKING:
    from sandbox._core.sandbox import Sandbox, Session

__tracebackhide__ = True


@dataclass(slots=True)
class _Use:
    """One test's use of the fixture."""

    session: "Session"
    passed: bool | None = None  # None until the test's body has run


_USE = pytest.StashKey[_Use]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tool-sandbox")
    group.addoption(
        "--sandbox-mode",
        choices=MODES,
        help=f"what sandboxes do with their cassettes (default: {MODE_VARIABLE}, else replay)",
    )
    group.addoption(
        "--sandbox-http",
        choices=MODES,
        help=f"the same for the requests of those with http=True (default: {HTTP_VARIABLE}, "
        "else the mode)",
    )
    group.addoption(
        "--sandbox-prune",
        action="store_true",
        help="after a whole, passing run, drop the calls and cassettes that no test used",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "sandbox(cassette=None, **options): arguments for this test's tool_sandbox"
    )
    pruner = None
    if config.getoption("--sandbox-prune"):
        from sandbox._pytest_plugin.pruning import Pruner

        config.pluginmanager.register(pruner := Pruner(config))
    host, patch = Host(config, pruner), pytest.MonkeyPatch()
    config.pluginmanager.register(host)
    config.add_cleanup(patch.undo)
    patch.setattr("sandbox._modes.host", host.opened)
    # Through the environment they reach every Sandbox, in any fixture or child process.
    for option, variable in ("--sandbox-mode", MODE_VARIABLE), ("--sandbox-http", HTTP_VARIABLE):
        if mode := config.getoption(option):
            patch.setenv(variable, mode)


@pytest.fixture
def sandbox_options() -> dict[str, Any]:
    """Arguments for every `tool_sandbox`. Override it to set `world`, `now` or `redact`."""
    return {}


@pytest.fixture
def tool_sandbox(
    request: pytest.FixtureRequest, sandbox_options: dict[str, Any]
) -> Iterator["Sandbox"]:
    """An open `Sandbox` on this test's cassette, `cassettes/<module>/<test>.jsonl`."""
    from sandbox._core.sandbox import Sandbox, session_of

    item = request.node
    options = _options(item, sandbox_options, inspect.signature(Sandbox))
    shared = options.pop("cassette", None)
    box = Sandbox(paths.root_of(item) / shared if shared else paths.own_cassette(item), **options)
    session = session_of(box)
    session.open(paths.name_of(item) if shared else None)
    use = item.stash[_USE] = _Use(session)
    yield box
    if use.passed:
        session.close(None)
    else:
        session.abandon()


def _options(
    item: pytest.Item, defaults: dict[str, Any], signature: inspect.Signature
) -> dict[str, Any]:
    """The fixture's options, under the module's markers, under the class's, under the test's."""
    options = dict(defaults)
    try:
        signature.bind(**options)
        for marker in reversed(list(item.iter_markers("sandbox"))):
            given = signature.bind(*marker.args, **marker.kwargs).arguments
            options |= {k: v for k, v in given.items() if k != "cassette" or v is not None}
    except TypeError as error:
        raise TypeError(
            f"The sandbox marker or sandbox_options {error}. They take: "
            f"{', '.join(signature.parameters)}. Options such as writes= go to wrap()."
        ) from None
    return options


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
        if use := item.stash.get(_USE, None):
            use.session.check(failure)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    use = item.stash.get(_USE, None)
    if use and call.when == "call":  # once more for each subtest
        use.passed = report.passed and use.passed is not False
    elif use and call.when == "teardown":
        del item.stash[_USE]
    return report

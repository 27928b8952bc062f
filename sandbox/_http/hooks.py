"""vcrpy patches the HTTP libraries. Its stubs ask this cassette, which keeps nothing itself."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from vcr.cassette import Cassette
from vcr.patch import patch_cassette

Serve = Callable[[Any], dict[str, Any] | None]
Keep = Callable[[Any, dict[str, Any]], None]

# These call the user's own code, such as the app under test, which must run in replay too.
_IN_PROCESS = [
    ("ASGITransport", "handle_async_request"),
    ("WSGITransport", "handle_request"),
    ("MockTransport", "handle_request"),
    ("MockTransport", "handle_async_request"),
]


def intercepted(
    serve: Serve, keep: Keep, exempt: Callable[[], bool]
) -> AbstractContextManager[Any]:
    """A request that `serve` has no response for is sent, and `keep` gets what came back."""

    class Hooks(Cassette):  # type: ignore[misc]
        write_protected = False

        def filter_request(self, request: Any) -> Any:
            return None if exempt() else request

        def can_play_response_for(self, request: Any) -> bool:
            return not exempt()

        def play_response(self, request: Any) -> dict[str, Any] | None:
            return serve(request)

        def find_requests_with_most_matches(self, request: Any) -> list[tuple[Any]]:
            return [(request,)]  # how aiohttp's stub follows a redirect

        def append(self, request: Any, response: dict[str, Any]) -> None:
            if not exempt():
                keep(request, response)

        _append_filtered_request = append

    hooks = Hooks("tool-sandbox", custom_patches=_unpatched())
    patched: AbstractContextManager[Any] = patch_cassette(hooks)
    return patched


def _unpatched() -> list[tuple[type, str, Any]]:
    """vcrpy applies custom patches last, so these undo its own."""
    libraries = filter(None, map(sys.modules.get, ("httpx", "httpx2")))
    places = [(getattr(lib, name), method) for lib in libraries for name, method in _IN_PROCESS]
    return [(transport, method, getattr(transport, method)) for transport, method in places]

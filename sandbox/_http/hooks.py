"""vcrpy patches the HTTP libraries. Its stubs ask this cassette, which keeps nothing itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from vcr.cassette import Cassette
from vcr.patch import patch_cassette

Serve = Callable[[Any], dict[str, Any] | None]
Keep = Callable[[Any, dict[str, Any]], None]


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

    patched: AbstractContextManager[Any] = patch_cassette(Hooks("tool-sandbox"))
    return patched

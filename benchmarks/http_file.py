"""The size of a 30-turn conversation's HTTP file, against that of its last request."""

import tempfile
from pathlib import Path

from tests.http.clients import ask, http_file, offline
from tests.http.stub import Stub

TURNS = 30


def ratio(cassette: Path, characters: int) -> float:
    stub = Stub(lambda request: f"Answer {len(stub.requests)}. ".ljust(characters, "a"))
    said: list[str] = []
    with offline(cassette, "record"):
        for number in range(TURNS):
            said.append(f"Question {number}. ".ljust(characters, "q"))
            said.append(ask(stub, *said))
    stub.stop()
    return http_file(cassette).stat().st_size / len(stub.requests[-1].body)


if __name__ == "__main__":
    print("| characters a message | file / last request |\n|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for characters in (40, 100, 400, 2000):
            print(
                f"| {characters:,} | {ratio(Path(folder, f'{characters}.jsonl'), characters):.1f} |"
            )

"""One library doing one job, in a process of its own, so that its memory can be measured.

python -m benchmarks.contenders LIBRARY record|replay CALLS FOLDER
"""

import json
import resource
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

ROWS = [
    {
        "order_id": 48200 + row,
        "placed_on": f"2026-04-{row + 11}",
        "status": "awaiting_pickup",
        "total": 19.5 * row,
        "note": "Leave the parcel at the front desk if nobody answers the door.",
    }
    for row in range(6)
]


def orders(customer: int, status: str = "open", limit: int = 10) -> dict:
    """About 1 KB of JSON, which costs next to nothing to make."""
    return {"customer": customer, "rows": ROWS}


def cancel(customer: int) -> dict:
    return orders(customer)


def floor(folder, recording, calls):
    """A dict lookup and a fresh copy of the result: the least that any replay must do."""
    import msgspec

    held = {(n, "open", 10): msgspec.json.encode(orders(n)) for n in range(calls)}
    decode = msgspec.json.Decoder().decode

    @contextmanager
    def session():
        yield lambda customer, status="open", limit=10: decode(held[customer, status, limit])

    return session()


def tool_sandbox(folder, recording, calls, writes=False):
    from sandbox import Sandbox

    @contextmanager
    def session():
        with Sandbox(folder / "calls.jsonl", mode="record" if recording else "replay") as box:
            read, write = box.wrap([orders, cancel], writes=["cancel"])
            yield (lambda n: read(n) if n % 10 else write(n)) if writes else read

    return session()


def agenttape(folder, recording, calls):
    from agenttape import tool, use_cassette

    @contextmanager
    def session():
        mode = "all" if recording else "none"
        with use_cassette("calls", mode=mode, cassette_dir=folder, format="json"):
            yield tool(orders)

    return session()


def toolsnap(folder, recording, calls):
    from toolsnap import replay, snap

    @contextmanager
    def session():
        yield (snap if recording else replay)(str(folder / "calls.jsonl"))(orders)

    return session()


class Orders(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(orders(int(self.path[1:]))).encode())

    def log_message(self, *args):
        pass


def vcrpy(folder, recording, calls):
    """It records HTTP alone, so the tool sits behind a loopback server."""
    import http.client

    import vcr

    server = HTTPServer(("127.0.0.1", 0), Orders)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def get(customer):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("GET", f"/{customer}")
        return json.loads(connection.getresponse().read())

    @contextmanager
    def session():
        mode = "all" if recording else "none"
        options = {"record_mode": mode, "serializer": "json", "match_on": ["method", "path"]}
        with vcr.use_cassette(str(folder / "calls.json"), **options):
            yield get

    return session()


LIBRARIES = {
    "floor": floor,
    "tool-sandbox": tool_sandbox,
    "tool-sandbox, 1 write in 10": lambda *args: tool_sandbox(*args, writes=True),
    "agenttape": agenttape,
    "toolsnap": toolsnap,
    "vcrpy": vcrpy,
}


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def measure(library, job, calls, folder):
    """Opening runs to the end of the first call, since a library may put its work off till then."""
    with TemporaryDirectory() as scratch:  # so that no import is timed
        for recording in (True, False):
            with LIBRARIES[library](Path(scratch), recording, 1) as tool:
                tool(0)
    session = LIBRARIES[library](folder, job == "record", calls)
    idle, started = peak_bytes(), process_time()
    with session as tool:
        tool(0)
        opened = process_time()
        for customer in range(1, calls):
            result = tool(customer)
    ended = process_time()
    if result != orders(calls - 1):
        sys.exit(f"{library} gave a wrong answer")
    return {"open": opened - started, "calls": ended - opened, "memory": peak_bytes() - idle}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))))

"""The team's own fake of its payments API, on a free local port."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ledger: dict[str, list[dict]] = {"charges": [], "refunds": []}


def reset() -> None:
    for payments in ledger.values():
        payments.clear()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        kind = self.path.strip("/")
        payment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        payment["id"] = f"{kind[:2]}_{len(ledger[kind]) + 101}"
        ledger[kind].append(payment)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(payment).encode())

    def log_message(self, *args):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
URL = f"http://127.0.0.1:{server.server_port}"

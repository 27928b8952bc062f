"""Stand-ins for a payments provider and for a model's API, on loopback. The model is scripted."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

Json = dict[str, Any]


class Service(HTTPServer):
    """It answers from the moment that it is made until its `with` block ends."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def answer(self, body: Json, key: str | None) -> Json:
        """The reply to a request with this body and idempotency key."""
        raise NotImplementedError


class Payments(Service):
    """It knows one charge. A refund with a key that it has seen gets the first one back."""

    def reset(self) -> None:
        """Forget every refund."""
        self.refunds: dict[object, Json] = {}

    def state(self) -> Json:
        """What `ServiceWorld` watches."""
        return {"refunds": list(self.refunds.values())}

    def answer(self, body: Json, key: str | None) -> Json:
        """The charge, or for a request with a body the refund."""
        if not body:
            return {"cents": 6000, "note": "Two kettles, of which one came dented."}
        return self.refunds.setdefault(key or object(), {"id": len(self.refunds) + 1, **body})


class Model(Service):
    """It reads the one number in a customer's message."""

    def answer(self, body: Json, key: str | None) -> Json:
        """A reply in the form of OpenAI's chat completions."""
        [number] = re.findall(r"\d+", body["messages"][-1]["content"])
        return {"choices": [{"message": {"role": "assistant", "content": number}}]}


class _Handler(BaseHTTPRequestHandler):
    server: Service

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        reply = json.dumps(self.server.answer(body, self.headers["Idempotency-Key"])).encode()
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

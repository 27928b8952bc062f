"""A team's own fake of a service, which keeps JSON values by name."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Fake(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.values, self.writes = f"http://127.0.0.1:{self.server_port}", {}, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.values).encode())

    def do_POST(self):
        value = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if name := self.path[1:]:
            self.server.values[name] = value
            self.server.writes.append(name)
        else:
            self.server.values = value
        self.do_GET()

    def log_message(self, *_):
        pass


def ask(url, *value):
    """Post the value, if there is one, and give all values."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, json.dumps(*value).encode() if value else None) as reply:
        return json.load(reply)

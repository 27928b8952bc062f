"""The world outside: servers on loopback that count what reaches them."""

import datetime as dt
import ipaddress
import smtplib
import socketserver
import sqlite3
import ssl
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler


class Web(BaseHTTPRequestHandler):
    """Keeps the body of each POST, and answers every request with how many it has."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            return
        self.server.got.append(body)
        self.do_GET()

    def do_GET(self):
        body = str(len(self.server.got)).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class Mail(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.lower().startswith(b"data"):
                self.wfile.write(b"354 go on\r\n")
                lines = []
                for line in self.rfile:
                    if line == b".\r\n":
                        self.server.got.append(b"".join(lines))
                        break
                    lines.append(line)
            self.wfile.write(b"221 bye\r\n" if line.lower().startswith(b"quit") else b"250 ok\r\n")


class Lines(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.server.got.append(line)
            self.wfile.write(b"ok\n")


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, *args):
        pass  # a client that is stopped hangs up


@contextmanager
def serving(handler, certificate=None):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.got = []
        server.url = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_address[1]}"
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            server.socket = tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def self_signed(path):
    """Write a key and its certificate for 127.0.0.1 to one file."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=outside")
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1)
        .not_valid_before(dt.datetime(2020, 1, 1))
        .not_valid_after(dt.datetime(2099, 1, 1))
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(pem))
    return str(path)


class Outside:
    """Each way of having an effect, by name, and what has happened so far."""

    WAYS = ("post", "mail", "process", "file", "sqlite", "post_from_a_pool")

    def __init__(self, web, mail, folder):
        self.web, self._mail, self._ledger = web, mail, folder / "ledger.txt"
        self._db = sqlite3.connect(folder / "crm.db", isolation_level=None)
        self._db.executescript("pragma synchronous = off; create table notes (text)")
        self._pool = ThreadPoolExecutor(1)
        self.clear()

    def post(self, text):
        urllib.request.urlopen(self.web.url, text.encode()).close()

    def post_from_a_pool(self, text):
        self._pool.submit(self.post, text).result()

    def mail(self, text):
        with smtplib.SMTP(*self._mail.server_address, local_hostname="shop") as smtp:
            smtp.sendmail("shop@example.com", "ann@example.com", text)

    def process(self, text):
        subprocess.run(
            ["tee", "-a", self._ledger], input=f"{text}\n".encode(), stdout=subprocess.DEVNULL
        )

    def file(self, text):
        with self._ledger.open("a") as ledger:
            print(text, file=ledger)

    def sqlite(self, text):
        self._db.execute("insert into notes values (?)", [text])

    def count(self):
        """What a tool can read back: all but the mail."""
        with urllib.request.urlopen(self.web.url) as reply:
            return int(reply.read()) + len(self._stored())

    def happened(self):
        sent = [body.decode().strip() for body in self.web.got + self._mail.got]
        return sorted(sent + self._stored())

    def clear(self):
        self.web.got.clear()
        self._mail.got.clear()
        self._ledger.write_text("")
        self._db.execute("delete from notes")

    def close(self):
        self._db.close()
        self._pool.shutdown()

    def _stored(self):
        notes = [text for (text,) in self._db.execute("select text from notes")]
        return notes + self._ledger.read_text().splitlines()

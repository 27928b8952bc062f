"""A real, throwaway PostgreSQL on loopback."""

import time
from contextlib import contextmanager

import pytest

from sandbox import SandboxError


def programs():
    """The folder of the server's programs. Without them, the test is skipped."""
    pytest.importorskip("psycopg")
    from sandbox.worlds._postgres import server

    try:
        return server.programs()
    except SandboxError:
        pytest.skip("needs the PostgreSQL server programs, such as Debian's postgresql")


@contextmanager
def running():
    programs()
    from sandbox.worlds._postgres.server import PrivateServer

    server = PrivateServer()
    with server.running():
        yield server.url


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)

"""A real, throwaway PostgreSQL on loopback."""

import subprocess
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
    from sandbox.worlds._postgres import server

    private = server.PrivateServer(server.PRIVATE_URL)
    with server.running(private):
        yield private.url


@contextmanager
def loaded_by_psql(url, seed):
    """The URL of a new database on the same server, which `psql -f` has filled."""
    import psycopg

    fresh = url.removesuffix("postgres") + "fresh"
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE fresh TEMPLATE template0")
        try:
            admin.execute("ALTER DATABASE fresh SET timezone = 'UTC'")
            command = [programs() / "psql", "-Xq", "-f", seed, fresh]
            subprocess.run(command, cwd=seed.parent, capture_output=True, check=True, timeout=120)
            yield fresh
        finally:
            admin.execute("DROP DATABASE fresh WITH (FORCE)")


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)

"""A real, throwaway MariaDB and Redis on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

from tests.worlds.postgres.server import eventually


@contextmanager
def mysql():
    """Yield the options to connect with."""
    server = _program("mariadbd", "mariadb-server-core")
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/shop")  # noqa: PTH102
        options = ["--no-defaults", f"--datadir={folder}", f"--socket={folder}/socket"]
        options += ["--skip-grant-tables", "--skip-innodb", "--default-storage-engine=MyISAM"]
        options += [f"--user={getpass.getuser()}", "--bind-address=127.0.0.1", "--port"]
        with _listening(server, *options) as port:
            yield {"host": "127.0.0.1", "port": port, "database": "shop"}


@contextmanager
def redis():
    """Yield its port."""
    server = _program("redis-server", "redis-server")
    with _listening(server, "--bind", "127.0.0.1", "--save", "", "--port") as port:
        yield port


def _program(name, package):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return found or pytest.skip(f"needs {name}, such as Debian's {package}")


@contextmanager
def _listening(*command):
    def listens():
        assert process.poll() is None, f"{command[0]} did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, str(port)], **quiet) as process:
        try:
            eventually(listens)
            yield port
        finally:
            process.kill()

"""A server for one world, which ends with the process that started it."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sandbox._errors import SandboxError

# A shell looks after the server, so that it ends with its input, even if Python is killed.
_SUPERVISOR = """
mkdir -m 700 "$FOLDER" && cd "$FOLDER" || exit
trap 'rm -rf "$FOLDER"' EXIT
{script} &
server=$!
exec 3<&0
(read -r _ <&3; while kill -{signal} $server; do sleep 0.1; done) &
wait $server
kill $!
"""
_START_SECONDS = 120


class PrivateServer:
    """Its URL is known before it starts. `template` has places for a password and a port."""

    def __init__(self, template: str) -> None:
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        weakref.finalize(self, self._reserved.close)
        self._own = {"PORT": str(self._reserved.getsockname()[1]), "SECRET": secrets.token_hex(16)}
        self.url = template.format(**self._own)

    @contextmanager
    def running(
        self,
        program: Path,
        script: str,
        signal: str,
        answers: Callable[[], bool],
        folder: Path,
        **account: Any,
    ) -> Iterator[None]:
        """The last command of `script` is the server, which `signal` ends. It runs in `folder`."""
        if sys.platform != "linux":  # where a port can't be shared until somebody listens
            self._reserved.close()
        settings = {"PATH": os.defpath, "PROGRAM": str(program), "FOLDER": str(folder)}
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(
                ["/bin/sh", "-c", _SUPERVISOR.format(script=script.strip(), signal=signal)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                cwd="/",
                env=settings | self._own,
                start_new_session=True,  # out of reach of Ctrl-C, which would skip the clean-up
                **account,
            ) as shell,
        ):
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not answers():
                    if shell.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise SandboxError(
                            f"Can't start a private server with {program}. Fix the cause below, or "
                            "give the world the url= of a running one.\n"
                            + log.read(2000).decode(errors="replace")
                        )
                    time.sleep(0.01)
                yield
            finally:
                assert shell.stdin is not None
                with suppress(BrokenPipeError):  # a forked child may hold the pipe open
                    shell.stdin.write(b"\n")
                shell.wait()

"""Running a script in a process that has little memory or disk."""

import subprocess
import sys
import textwrap


def run_capped(limit, size, code):
    """The message of the `SandboxError` that `code` ends in."""
    script = f"""
import resource
from sandbox import Sandbox, SandboxError
from sandbox.worlds import MongoWorld, SqliteWorld
resource.setrlimit(resource.{limit}, ({size}, {size}))
try:
{textwrap.indent(code, "    ")}
except SandboxError as error:
    print(error)
"""
    return subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)

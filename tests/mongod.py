"""A real, throwaway MongoDB on loopback."""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pymongo

MISSING = "needs a mongod on PATH, such as conda-forge's mongodb"


def installed():
    return shutil.which("mongod") is not None


@contextmanager
def running():
    """Yield the URI of a replica set of one member, which transactions need."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    uri = f"mongodb://127.0.0.1:{port}/?directConnection=true"
    with tempfile.TemporaryDirectory(prefix="mongod-") as folder:
        log = Path(folder, "log")
        command = ["mongod", "--dbpath", folder, "--bind_ip", "127.0.0.1", "--port", str(port)]
        command += ["--replSet", "test", "--nounixsocket", "--wiredTigerCacheSizeGB", "0.25"]
        command += ["--setParameter", "ttlMonitorSleepSecs=1"]
        with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
            try:
                _wait(lambda: _listens(port), process, log)
                with pymongo.MongoClient(uri) as client:
                    members = [{"_id": 0, "host": f"127.0.0.1:{port}"}]
                    config = {"_id": "test", "members": members}
                    config["writeConcernMajorityJournalDefault"] = False  # no wait for the disk
                    client.admin.command("replSetInitiate", config)
                    _wait(lambda: client.admin.command("hello")["isWritablePrimary"], process, log)
                yield uri
            finally:
                process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _wait(ready, process, log):
    for _ in range(1200):
        if process.poll() is not None:
            break
        if ready():
            return
        time.sleep(0.05)
    raise RuntimeError(f"mongod did not start:\n{log.read_text()[-2000:]}")

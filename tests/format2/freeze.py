"""How `files/` was written. It adds the files that are missing, and needs commit 53a98f5:

cp -r tests/format2 CLONE_OF_53a98f5/tests && cd CLONE_OF_53a98f5 && python -m tests.format2.freeze

`adk.jsonl` needs the environment in which `.ci/frameworks` installs Google ADK.
"""

import contextlib
import importlib
import os
import shutil
import tempfile

from sandbox import Sandbox, faults
from tests.format1.app import echo
from tests.format2 import FILES, app, partials
from tests.http.stub import Raw, Stub
from tests.worlds.postgres import server


def desk(name, ledger):
    """Two paths, so that a refresh has one to bring along."""
    if (cassette := FILES / f"{name}.jsonl").exists():
        return
    model, chat = Stub(echo), Stub(lambda request: Raw({}))
    with ledger.world:
        for amount in 20, 5:
            with app.sandbox(cassette, "extend", ledger.world) as box:
                app.agent(box.wrap(app.Desk(ledger, chat.url)), model, [amount])
    if name == "object":
        box.trace.save(FILES / "trace.jsonl")


def office():
    if (cassette := FILES / "office.jsonl").exists():
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        Sandbox(cassette, mode="record") as box,
    ):
        app.clerk(box.wrap(app.office(), writes=["file"]))


def suite():
    if (FILES / "desk").exists():
        return
    suite = app.suite(FILES / "desk")
    suite.run(5, mode="extend")
    suite.run(5, mode="replay", out=FILES / "baseline.jsonl")
    suite.sweep([faults.error(), faults.timeout()], out=FILES / "sweep.jsonl")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(FILES / "desk", folder, dirs_exist_ok=True)
        app.suite(folder, short_by=1).run(5, mode="extend", out=FILES / "results.jsonl")


def contexts():
    for name in "agents", "adk":
        if not (cassette := FILES / f"{name}.jsonl").exists():
            with Sandbox(cassette, mode="record") as box:
                importlib.import_module(f"tests.format2.{name}").visit(box)


if __name__ == "__main__":
    os.environ["TOOL_SANDBOX_KEY"] = "the key of these tests"
    for name, ledger in app.LEDGERS.items():
        desk(name, ledger())
    with server.running() as url:
        for name, ledger in app.ON_POSTGRES.items():
            desk(name, ledger(url))
    office()
    suite()
    contexts()
    if not (FILES / "partials.jsonl").exists():
        partials.run(FILES / "partials.jsonl", "record", ("book", 3))

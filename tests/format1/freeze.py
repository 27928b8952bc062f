"""How `files/` was written. It adds the files that are missing, and needs commit 1bd2db6:

cd CLONE_OF_1bd2db6 && PYTHONPATH=.:THIS_REPOSITORY python -m tests.format1.freeze
"""

import shutil
import tempfile

from sandbox import Sandbox, faults
from tests.format1 import FILES, app
from tests.http.stub import Raw, Stub


def desks(stub):
    for name, desk in app.DESKS.items():
        if not (cassette := FILES / f"{name}.jsonl").exists():
            world, tools = desk()
            with world, app.sandbox(cassette, "record", world) as box:
                app.agent(box.wrap(tools), stub)
            if name == "mongo":
                box.trace.save(FILES / "trace.jsonl")


def office():
    if (FILES / "office.jsonl").exists():
        return
    office = app.Office()
    with Sandbox(FILES / "office.jsonl", mode="record", world=office.world) as box:
        tools = box.wrap(office.tools, external=["email"])
        app.clerk(tools)
        tools["email"]("ann")
    office.world.reset()
    with Sandbox(FILES / "unknown-effects.jsonl", mode="record") as box:
        app.clerk(box.wrap(office.tools))


def browser():
    if not (FILES / "browser.jsonl").exists():
        stub = Stub(lambda request: Raw({"number": len(stub.requests)}))
        with app.sandbox(FILES / "browser.jsonl", "record"):
            app.browser(stub)


def bank():
    if (FILES / "bank").exists():
        return
    suite = app.suite(FILES / "bank")
    suite.run(5, mode="extend")
    suite.run(5, mode="replay", out=FILES / "baseline.jsonl")
    suite.sweep([faults.error(), faults.timeout()], out=FILES / "sweep.jsonl")
    suite.sweep_budget(out=FILES / "budget.jsonl")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(FILES / "bank", folder, dirs_exist_ok=True)
        app.suite(folder, short_by=1).run(5, mode="extend", out=FILES / "results.jsonl")


if __name__ == "__main__":
    desks(Stub(app.echo))
    office()
    browser()
    bank()

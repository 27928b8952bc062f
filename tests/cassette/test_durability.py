import subprocess
import sys

import pytest

from sandbox import CassetteError, Sandbox, SandboxWarning
from tests.cli.command import as_json
from tests.core.bank import Bank, lines, record, replay

posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork and resource limits")


def recover(cassette):
    return as_json("recover", cassette)["added"]


def fail_halfway(bank):
    bank.pay(30), bank.balance()
    raise RuntimeError


def test_a_failed_recording_keeps_the_old_cassette_and_its_own_calls(cassette):
    record(cassette, Bank(), lambda b: b.balance(), writes=["pay"])
    old = cassette.read_bytes()
    with pytest.raises(RuntimeError):
        record(cassette, Bank(), fail_halfway, writes=["pay"])
    assert cassette.read_bytes() == old
    with pytest.warns(SandboxWarning, match=r"\.partial\. `sandbox recover .*calls\.jsonl`"):
        assert replay(cassette, Bank(), lambda b: b.balance()) == 100
    assert recover(cassette) == 2
    seen = replay(cassette, Bank(), lambda b: [b.balance(), b.pay(30), b.balance()])
    assert (seen, list(cassette.parent.iterdir())) == ([100, "paid", 70], [cassette])


def test_a_failed_extend_keeps_its_calls_in_the_cassette(cassette):
    with pytest.raises(RuntimeError), Sandbox(cassette, mode="extend") as box:
        fail_halfway(box.wrap(Bank(), writes=["pay"]))
    assert (len(lines(cassette)), list(cassette.parent.iterdir())) == (2, [cassette])


def test_a_clean_recording_discards_the_failed_one_before_it(cassette):
    with pytest.raises(RuntimeError):
        record(cassette, Bank(), fail_halfway)
    with pytest.warns(SandboxWarning, match="a clean recording discards it"):
        record(cassette, Bank(), lambda b: b.balance())
    assert list(cassette.parent.iterdir()) == [cassette]


def test_recording_a_run_that_makes_no_call_keeps_the_cassette(cassette):
    record(cassette, Bank(), lambda b: b.balance())
    old = cassette.read_bytes()
    with Sandbox(cassette, mode="record"):
        pass
    assert cassette.read_bytes() == old


def test_a_run_with_no_call_still_takes_a_new_clock(cassette):
    record(cassette, Bank(), lambda b: b.balance())
    for mode in "record", "replay":
        with Sandbox(cassette, mode=mode, now="2026-05-01"):
            pass
    assert b"2026-05-01" in cassette.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only /proc refuses root too")
@pytest.mark.parametrize("mode", ["record", "extend"])
def test_a_folder_that_cannot_be_written_is_found_before_any_real_call(mode):
    with pytest.raises(CassetteError, match=r"Can't write /proc/cassettes/calls\.jsonl"):
        Sandbox("/proc/cassettes/calls.jsonl", mode=mode).__enter__()


def test_the_partial_recording_of_a_live_run_is_left_alone(cassette):
    record(cassette, Bank(), lambda b: b.pay(1))
    with Sandbox(cassette, mode="record") as box:
        box.wrap(Bank()).balance()
        assert recover(cassette) == 0
        assert len(list(cassette.parent.glob("*.partial"))) == 1


# Each child saves over and over, so that kills land in calls, in saves and between them. It names
# a call on the pipe only once that call has returned.
KILLER = """
import itertools, os, random, signal, sys, time
import filelock
from sandbox import Sandbox

def work(path, mode, finished):
    for start in itertools.count(0, 5):
        with Sandbox(path, mode=mode) as box:
            tool = box.wrap({"pad": lambda n: "x" * 5000}, writes=[])["pad"]
            for n in range(start, start + 5):
                tool(n)
                os.write(finished, b"%d " % n)

chance = random.Random(1)
for kill in range(50):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        work(f"{sys.argv[1]}/{kill}.jsonl", ["record", "extend"][kill % 2], writer)
    os.close(writer)
    said = b""
    while said.count(b" ") < 6:
        said += os.read(reader, 4096) or sys.exit("the child died")
    time.sleep(chance.uniform(0, 0.02))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    print((said + os.read(reader, 1 << 16)).split()[-1].decode(), flush=True)
"""


@posix
def test_50_kills_damage_no_cassette_and_lose_no_finished_call(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", KILLER, tmp_path], timeout=120)
    last_calls = list(map(int, output.split()))
    assert len(last_calls) == 50
    assert list(tmp_path.glob("*.partial"))
    for kill, last in enumerate(last_calls):
        path = tmp_path / f"{kill}.jsonl"
        saved = len(lines(path))
        assert (saved > 0, saved % 5) == (True, 0)
        recover(path)
        held = {line["args"]["n"] for line in lines(path)}
        # Recording keeps only the latest run, which may have been saved just before the kill.
        needed = range(0 if kill % 2 else last - last % 5, last + 1)
        assert held >= set(needed) or (last % 5 == 4 and min(held) == last + 1)


RACERS = """
import os, sys
from sandbox import Sandbox

for racer in range(4):
    if not os.fork():
        for n in range(15):
            with Sandbox(sys.argv[1], mode="extend") as box:
                box.wrap({"echo": lambda n: n}, writes=[])["echo"](racer * 15 + n)
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(4)]))
"""


@posix
def test_processes_that_extend_one_cassette_lose_no_call(cassette):
    subprocess.run([sys.executable, "-c", RACERS, cassette], check=True, timeout=120)
    assert sorted(line["result"] for line in lines(cassette)) == list(range(60))
    assert list(cassette.parent.iterdir()) == [cassette]


FULL_DISK = """
import resource, sys
from sandbox import CassetteError, Sandbox

path, mode, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
try:
    with Sandbox(path, mode=mode) as box:
        try:
            box.wrap({"pad": lambda n: "x" * n}, writes=[])["pad"](size)
        except Exception:
            pass
except CassetteError as error:
    print(error)
"""


@posix
@pytest.mark.parametrize(("mode", "size"), [("record", 5000), ("extend", 5000), ("extend", 1500)])
def test_running_out_of_room_raises_and_leaves_the_old_cassette(cassette, mode, size):
    record(cassette, {"pad": lambda n: "x" * n}, lambda t: t["pad"](2000), writes=[])
    old = cassette.read_bytes()
    command = [sys.executable, "-B", "-c", FULL_DISK, cassette, mode, str(size)]
    assert "The file is as it was" in subprocess.check_output(command, text=True)
    assert cassette.read_bytes() == old
    assert {path.suffix for path in cassette.parent.iterdir()} <= {".jsonl", ".partial"}


def test_recovered_calls_keep_their_code_whichever_tool_came_first(cassette, tmp_path):
    with pytest.raises(RuntimeError):
        record(cassette, Bank(), fail_halfway, writes=["pay"])
    recover(cassette)
    record(
        whole := tmp_path / "whole.jsonl", Bank(), lambda b: (b.pay(30), b.balance()), writes="pay"
    )
    assert cassette.read_bytes() == whole.read_bytes()

import os
import shutil
import subprocess

import pytest

from sandbox import Sandbox, SandboxError
from sandbox.worlds import Change, DirectoryWorld

SEED = {"a.txt": "one\r\n", "docs/b.bin": b"\xff", "empty/": ""}
WRITES = {
    "same size": lambda path: (path / "a.txt").write_bytes(b"two\r\n"),
    "new": lambda path: (path / "docs/new").write_text(""),
    "remove": lambda path: (path / "a.txt").unlink(),
    "rename": lambda path: (path / "docs").rename(path / "papers"),
    "run bit": lambda path: (path / "a.txt").chmod(0o755),
    "link": lambda path: (path / "link").symlink_to("docs"),
    "folder": lambda path: (path / "empty/inner").mkdir(0o500),
    "file for folder": lambda path: ((path / "empty").rmdir(), (path / "empty").touch()),
    "pipe": lambda path: os.mkfifo(path / "pipe"),
    "everything": shutil.rmtree,
}


@pytest.fixture
def world():
    with DirectoryWorld(SEED) as world:
        yield world


def contents(path):
    return {
        str(item.relative_to(path)): (item.lstat().st_mode, item.is_file() and item.read_bytes())
        for item in path.rglob("*")
    }


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_seen_and_undone(world, write):
    path, seeded = world.path, contents(world.path)
    for _ in range(20):  # some of these fall within one tick of the disk's clock
        assert world.fingerprint() == world.seed_hash()
        write(path)
        assert world.fingerprint() != world.seed_hash()
        world.reset()
        assert (world.path, contents(path)) == (path, seeded)


def test_times_and_caches_are_no_part_of_the_state_and_a_reset_clears_caches(world):
    os.utime(world.path / "a.txt", (1, 1))
    (world.path / "docs/__pycache__").mkdir()
    (world.path / "docs/__pycache__/b.pyc").touch()
    assert world.fingerprint() == world.seed_hash()
    world.reset()
    assert not (world.path / "docs/__pycache__").exists()


def test_a_write_that_puts_the_old_time_back_is_seen(world):
    file = world.path / "a.txt"
    os.utime(file, (1, 1))
    world.fingerprint()
    file.write_bytes(b"two\r\n")
    os.utime(file, (1, 1))
    assert world.fingerprint() != world.seed_hash()


def test_ignore_reads_like_a_gitignore():
    seed = {"a.log": "", "keep.log": "", "build/x": "", "src/build": ""}
    with DirectoryWorld(seed, ignore=["*.log", "!keep.log", "build/"]) as world:
        assert sorted(contents(world.path)) == ["keep.log", "src", "src/build"]


@pytest.mark.parametrize("name", ["docs", "a.txt", "new", "."])
def test_a_reset_never_follows_a_link(world, tmp_path, name):
    (tmp_path / "b.bin").write_text("precious")
    before, link = contents(tmp_path), world.path / name
    for end in world.reset, world.close:
        subprocess.run(["rm", "-rf", link], check=True)
        link.symlink_to(tmp_path / "b.bin" if name == "a.txt" else tmp_path)
        assert world.fingerprint() != world.seed_hash()
        end()
        assert contents(tmp_path) == before
    assert not link.parent.joinpath(link.name).exists()


def test_a_folder_is_copied_with_its_run_bits_and_links_and_never_changed(tmp_path):
    (tmp_path / "run.sh").write_text("echo")
    (tmp_path / "run.sh").chmod(0o700)
    (tmp_path / "alias").symlink_to(tmp_path / "run.sh")
    before = contents(tmp_path)
    with DirectoryWorld(tmp_path) as world:
        assert os.access(world.path / "run.sh", os.X_OK)
        (world.path / "alias").write_text("exit")
        assert world.changes() == [Change("run.sh", None, "echo", "exit")]
    assert contents(tmp_path) == before


def test_changes_list_files_links_and_empty_folders(world):
    shutil.rmtree(world.path / "docs")
    (world.path / "a.txt").write_text("two")
    (world.path / "empty/link").symlink_to("../a.txt")
    (world.path / "new").mkdir()
    assert world.changes() == [
        Change("a.txt", None, "one\r\n", "two"),
        Change("docs/b.bin", None, b"\xff", None),
        Change("empty/link", None, None, "-> ../a.txt"),
        Change("new/", None, None, ""),
    ]


def test_git_status_is_a_read_and_git_add_a_write(tmp_path):
    def git(folder, *words):
        subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)

    for name in "a", "longer name", "b":
        (tmp_path / name).write_text("same")
    git(tmp_path, "init")
    git(tmp_path, "add", "a", "longer name")
    with DirectoryWorld(tmp_path) as world:
        git(world.path, "status")
        assert (world.path / ".git/index").read_bytes() != (tmp_path / ".git/index").read_bytes()
        assert world.fingerprint() == world.seed_hash()
        git(world.path, "add", "b")
        assert [change.table for change in world.changes()] == [".git/index"]


@pytest.mark.parametrize("how", ["cwd", "-C", "shell"])
def test_git_in_the_folder_sees_the_pinned_clock(tmp_path, cassette, how):
    def git(words):
        command = f"git -c user.name=Ann -c user.email=ann@shop.example {words}"
        if how == "shell":
            return subprocess.check_output(f"cd {world.path} && {command}", shell=True, text=True)
        where = ["-C", world.path] * (how == "-C")
        folder = world.path if how == "cwd" else None
        return subprocess.check_output(["git", *where, *command.split()[1:]], cwd=folder, text=True)

    subprocess.run(["git", "init", "-q", tmp_path / "seed"], check=True)
    steps = ["commit -q --allow-empty -m first", "checkout -qb fix", "log -g --format=%at.%ct.%gd"]
    with DirectoryWorld(tmp_path / "seed") as world:
        for mode, count in ("record", 2), ("extend", 3):
            with Sandbox(cassette, mode=mode, world=world, now="2026-05-01") as box:
                *_, last = map(box.wrap(git), steps[:count])
        assert last.split()[0] == "1777593600.1777593600.HEAD@{0}"
        assert (world.path / ".git/logs/HEAD").read_text().count(" 1777593600 +0000") == 2


@pytest.mark.parametrize(
    ("seed", "message"),
    [
        ({"../a": ""}, "a path inside the folder"),
        ({"/a": ""}, "a path inside the folder"),
        ({"a": 1}, "expected text or bytes"),
        ({"a": "", "a/b": ""}, "another entry is at a"),
        ("no/such/folder", "no/such/folder: No such file"),
    ],
)
def test_a_bad_seed_says_where(seed, message):
    with pytest.raises(SandboxError, match=message):
        DirectoryWorld(seed).seed_hash()


def test_a_seed_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**32)
    with pytest.raises(SandboxError, match=r"limit of .* huge .*ignore="):
        DirectoryWorld(tmp_path).seed_hash()

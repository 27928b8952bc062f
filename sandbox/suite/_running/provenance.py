"""What a run was made from, and whether an earlier one was made from the same."""

import datetime as dt
import hashlib
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sandbox import _clock
from sandbox._codec import Coder, key
from sandbox._core.catch_up import known_seed, to_seed
from sandbox._core.session import Mode
from sandbox._errors import SandboxError
from sandbox._redaction import Redactor
from sandbox._trace import save_value
from sandbox.suite._cases.case import Case, WorldFactory
from sandbox.suite._results.gate import describe_changes
from sandbox.suite._results.results import Header
from sandbox.suite._results.saved import save_meta, save_text
from sandbox.suite._running.play import Setup
from sandbox.suite._running.workers import Stage
from sandbox.suite._running.worlds import Worlds
from sandbox.suite._text import listed


def make_header(name: str, stage: Stage, cases: Sequence[Case], trials: int, mode: Mode) -> Header:
    rules = stage.setup.options.get("redact", ())
    return Header(
        suite=name,
        cases={case.id: _case_hash(case, stage.coder, Redactor(rules)) for case in cases},
        trials_per_case=trials,
        mode=mode,
        commit=_commit(),
        seed=_seed_hash(stage, cases, mode),
        started=dt.datetime.now(dt.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        meta=save_meta(stage.setup.meta, stage.coder, Redactor(rules)),
    )


def check_resumable(path: Path, old: Header, new: Header) -> None:
    if changes := list(_changes(old, new)):
        raise SandboxError(
            f"{path} can't be resumed, as its trials and the new ones would not be comparable: "
            f"{'; '.join(changes)}. Undo that, or run afresh without resuming."
        )


def _changes(old: Header, new: Header) -> Iterator[str]:
    for name in ("suite", "commit", "mode"):
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            yield f"the {name} changed from {was} to {now}"
    names = old.meta | new.meta
    if differing := [n for n in names if key(old.meta.get(n)) != key(new.meta.get(n))]:
        yield f"meta changed ({listed(differing)})"
    if difference := describe_changes(old.cases, new.cases):
        yield f"the cases changed ({difference})"
    elif old.seed != new.seed:
        yield "the seed changed (a world's seed, now= or fault_seed=)"
    if (new.trials_per_case or 0) < (old.trials_per_case or 0):
        yield f"it was started with trials={old.trials_per_case}, which may only grow"


def _case_hash(case: Case, coder: Coder, redactor: Redactor) -> str:
    """Made after redaction, so that CI's dummy for a secret gives the same case."""
    meta = save_meta(case.meta or {}, coder, redactor)
    given = redactor.tree(save_value(case.input, coder))
    chain = save_text(repr(case.chain), redactor)
    return _digest([given, chain, meta, case.category, case.critical])


def _seed_hash(stage: Stage, cases: Sequence[Case], mode: Mode) -> str:
    options = stage.setup.options
    factories = {stage.world_key(case): case.world or stage.setup.world for case in cases}
    seeds = stage.call(_seeds, factories, mode)
    by_case = {case.id: seeds[stage.world_key(case)] for case in cases}
    return _digest([by_case, options.get("now"), repr(options.get("fault_seed", 0))])


def _seeds(
    setup: Setup, worlds: Worlds, factories: Mapping[int, WorldFactory | None], mode: Mode
) -> dict[int, str | None]:
    seeds: dict[int, str | None] = {}
    with _clock.pinned(setup.options.get("now")):
        for world_key, factory in factories.items():
            with worlds.lend(world_key, factory) as world:
                seed = None if world is None else known_seed(world)
                if seed is None and world is not None and mode != "replay":  # replay needs no world
                    seed = to_seed(world)
                seeds[world_key] = seed.seed if seed else None
    return seeds


def _digest(tree: Any) -> str:
    return hashlib.sha256(key(tree)).hexdigest()[:16]


def _commit() -> str | None:
    try:
        command = ["git", "rev-parse", "--verify", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):  # no git, or no repository here
        return None

"""A run of a suite: what it was made from, which trials are left, and where each is written."""

import datetime as dt
import hashlib
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import rich.console
import rich.progress

from sandbox import _files
from sandbox._cassette.format1 import Format1Redactor
from sandbox._codec import key
from sandbox._errors import SandboxError, SandboxWarning
from sandbox._trace import save_value
from sandbox._watch.code import code_of
from sandbox.scoring._spelling import exact
from sandbox.suite._cases.case import Case, pin
from sandbox.suite._results.gate import Until, describe_changes
from sandbox.suite._results.results import (
    RESULTS,
    Results,
    ResultsHeader,
    read_results,
    with_trials,
)
from sandbox.suite._results.trial import SavedTrial, Trial, load_trial, save_meta, save_text
from sandbox.suite._running.cassettes import CaseCassette
from sandbox.suite._running.plan import Setup
from sandbox.suite._running.workers import Strand, Workers
from sandbox.suite._text import listed


@dataclass(frozen=True, slots=True)
class Progress:
    """A `trial` has ended, which makes `done` of `total`. A sweep's total grows as it goes."""

    done: int
    total: int | None
    trial: Trial


Watcher = Callable[[Progress], object] | bool | None


def header_for(
    workers: Workers, cases: Sequence[Case], cassettes: Mapping[str, CaseCassette], **known: Any
) -> ResultsHeader:
    setup = workers.setup
    plans = [workers.plan(case, 0, cassettes[case.id]) for case in cases]
    distinct = {(plan.world_key, plan.now): plan for plan in plans}
    found = dict(zip(distinct, workers.seeds(list(distinct.values())), strict=True))
    worlds = {plan.case.id: found[plan.world_key, plan.now] for plan in plans}
    now, fault_seed = setup.options.get("now"), repr(setup.options.get("fault_seed", 0))
    seeds = {f"the world of {case}": seed for case, seed in worlds.items() if seed}
    return ResultsHeader(
        commit=git("rev-parse", "--verify", "HEAD") or None,
        seed=_digest([worlds, now, fault_seed]),
        seeds={n: _digest(v) for n, v in {"now=": now, "fault_seed=": fault_seed, **seeds}.items()},
        started=dt.datetime.now(dt.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        meta=save_meta(setup.meta, workers.coder, setup.redactor()),
        **about_cases(cases, setup) | known,
    )


def run_trials(
    header: ResultsHeader,
    signature: str,
    workers: Workers,
    cases: Sequence[Case],
    cassettes: Mapping[str, CaseCassette],
    *,
    out: Path | None,
    resume: bool,
    progress: Watcher,
    max_cost: float | None,
    until: Until | None,
) -> Results:
    per_case = header.trials_per_case or 1
    most = {case.id: max(per_case, case.trials) for case in cases}
    header.planned = {case: count for case, count in most.items() if count != per_case}
    header.sources = _sources(workers.setup, cassettes.values(), out) if out else {}
    replacing = any(cassette.replaces for cassette in cassettes.values())
    budget = _Budget(max_cost)

    def strands(wanted: Mapping[str, int]) -> Iterator[Strand]:
        done = {(trial.case, trial.trial) for trial in trials}
        for case in cases:
            left = [number for number in range(wanted[case.id]) if (case.id, number) not in done]
            if cassettes[case.id].writes:
                # In order, each from what the last recorded: no real call is made twice, and any
                # executor gives the same cassette.
                yield strand(case, left)
            else:
                yield from (strand(case, [number]) for number in left)

    def strand(case: Case, numbers: list[int]) -> Strand:
        cassette = cassettes[case.id]
        for number in takewhile(lambda _: not budget.gone, numbers):
            if cassette.unknown:
                raise SandboxError(
                    f"The trials of a case share {cassette.name}, which needs to know which calls "
                    f"change state, and the effects of {min(cassette.unknown)} are unknown. Pass "
                    "world= to the suite, or writes=[...] to wrap (writes=[] if no tool writes)."
                )
            trial, played = yield from workers.play(case, number, cassette)
            if played.saved:
                cassette.unknown = played.unknown
                cassette.save(played.recordings, crashed=not trial.reply or played.trial.outage)
            if played.saved or played.verdicts:
                added = "live" in (*trial.requests, *(step.source for step in trial.trace))
                cassette.annotate(signature, most[case.id], played.verdicts, added=added)
            played.trial.recorded = replacing and not cassette.replaces
            cassette.used |= played.used
            cassette.processes.add(played.process)
            if file:
                file.append(RESULTS.line(played.trial))
            trials.append(budget.paying(trial))
            report(trial)

    def so_far() -> Results:
        return with_trials(header, trials, workers.coder)

    with ExitStack() as stack:
        earlier, file = list[SavedTrial](), None
        if out:
            stack.enter_context(claimed(out, RESULTS))
            earlier = _start(out, header, resume=resume)
            file = stack.enter_context(closing(_files.Appender(out)))
        trials = [budget.paying(load_trial(saved, workers.coder)) for saved in earlier]
        for case in {saved.case for saved in earlier if saved.recorded}:
            cassettes[case].save()
        for cassette in cassettes.values() if resume else ():
            cassette.recover()
        report = stack.enter_context(reporting(progress, sum(most.values()), len(earlier)))
        least = {case.id: most[case.id] if case.critical else case.trials for case in cases}
        for saved in earlier:
            least[saved.case] = max(least[saved.case], saved.trial + 1)
        for wanted in until.rounds(least, most, so_far) if until else [most]:
            workers.drive(strands(wanted), queue=max_cost is None)
            if budget.gone and replace(so_far(), planned=wanted).missing:
                warnings.warn(f"{budget.gone}, so it stopped.", SandboxWarning, stacklevel=3)
                return so_far()
        if wanted != most:
            header.planned = {case: count for case, count in wanted.items() if count != per_case}
            if out:
                _files.write_lines(out, RESULTS, header, read_results(out)[1])
    return so_far()


class _Budget:
    def __init__(self, limit: float | None) -> None:
        self._limit, self._spent = limit, Decimal()  # as typed: in floats, 0.1 * 3 is over 0.3
        self.gone = ""  # why no more trials are to begin

    def paying(self, trial: Trial) -> Trial:
        if self._limit is not None and trial.reply:
            self._spent += Decimal(str(trial.reply.cost or 0))
            if trial.reply.cost is None:
                self.gone = f"The run has a max_cost, but {trial.case} gave no Reply(cost=)"
            elif self._spent and self._spent >= Decimal(str(self._limit)):
                self.gone = f"The run has spent {self._spent} of its max_cost of {self._limit:g}"
        return trial


@contextmanager
def claimed(out: Path, kind: _files.Kind) -> Iterator[None]:
    """Make sure, before any trial, that this run can write the file and that no other does."""
    _files.check_writable(out, kind)
    with _files.locked(out, wait=False) as free:
        if not free:
            raise SandboxError(
                f"Another run is writing {out}. Wait for it, or choose another file."
            )
        yield


def keep_old(out: Path) -> None:
    """Its trials were paid for, so a file that is about to be replaced is copied beside itself."""
    if _files.marker_of(out):
        old = next(path for n in count(1) if not (path := Path(f"{out}.{n}")).exists())
        try:
            shutil.copy2(out, old)
        except OSError as error:
            old.unlink(missing_ok=True)
            raise SandboxError(f"Can't keep {out} as {old}: {error.strerror}.") from error


def _start(out: Path, header: ResultsHeader, *, resume: bool) -> list[SavedTrial]:
    """Write the file as the run starts, less any torn line, and give the trials that it keeps."""
    earlier: list[SavedTrial] = []
    if resume and _files.marker_of(out):
        old, earlier = read_results(out)
        if changes := list(_changes(old, header)):
            raise SandboxError(
                f"{out} can't be resumed, as its trials and the new ones would not be comparable: "
                f"{'; '.join(changes)}. Undo that, or run afresh without resuming."
            )
        header.started = old.started
        earlier = [saved for saved in earlier if not saved.outage]
    else:
        keep_old(out)
    _files.write_lines(out, RESULTS, header, earlier)
    return earlier


def _changes(old: ResultsHeader, new: ResultsHeader) -> Iterator[str]:
    for name in ("suite", "commit", "mode"):
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            yield f"the {name} changed from {was} to {now}"
    if edited := _edited(old.sources, new.sources):
        yield f"the agent was edited ({listed(edited)})"
    names = old.meta | new.meta
    if differing := [n for n in names if key(old.meta.get(n)) != key(new.meta.get(n))]:
        yield f"meta changed ({listed(differing)})"
    if difference := describe_changes(old.cases, new.cases):
        yield f"the cases changed ({difference})"
    elif old.seed != new.seed:
        yield "the seed changed (a world's seed, now= or fault_seed=)"
    if (new.trials_per_case or 0) < (old.trials_per_case or 0):
        yield f"it was started with trials={old.trials_per_case}, which may only grow"


def about_cases(cases: Sequence[Case], setup: Setup) -> dict[str, Any]:
    """What results hold of the cases that scored them."""
    redactor = setup.redactor()
    return {
        "cases": {case.id: _case_hash(case, setup) for case in cases},
        "checks": {case.id: _check_hashes(case, setup) for case in cases},
        "checkpoints": {
            case.id: [save_text(point.name, redactor) for point in case.chain.checkpoints]
            for case in cases
        },
        "tells_abstention": setup.abstained is not None,
    }


def _check_hashes(case: Case, setup: Setup) -> list[str]:
    """A checkpoint's name or weight does not count."""
    chain, redactor = case.chain, setup.redactor()
    spelled = [f"{exact(point.check)} {point.after}" for point in chain.checkpoints]
    spelled += [f"{exact(rule)} ()" for rule in chain.rules]
    return [
        hashlib.sha256(save_text(text, redactor).encode()).hexdigest()[:12] + pin([check], redactor)
        for text, check in zip(spelled, chain._checks(), strict=True)
    ]


def _case_hash(case: Case, setup: Setup) -> str:
    """Made after redaction, so that CI's dummy for a secret gives the same case."""
    coder, redactor = setup.coder(), Format1Redactor(setup.options.get("redact", ()))
    meta = save_meta(case.meta or {}, coder, redactor)
    given = redactor.tree(save_value(case.input, coder))
    chain = save_text(repr(case.chain), redactor)
    faults = (save_text(str(injection), redactor) for injection in case._injections())
    digest = _digest([given, chain, meta, case.category, case.critical, *faults])
    return digest + pin(case.chain._checks(), setup.redactor())


def _digest(tree: Any) -> str:
    return hashlib.sha256(key(tree)).hexdigest()[:16]


def _sources(
    setup: Setup, cassettes: Iterable[CaseCassette], out: Path
) -> dict[str, dict[str, str]]:
    """What the commit does not tell: the code that `run` reaches, and git's edited files."""
    code, root = code_of(setup.run), Path(git("rev-parse", "--show-toplevel"))
    # The script is edited to resume, and counts only by the code that `run` reaches in it.
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").resolve()
    folders, files = {each.path.parent for each in cassettes if each.path}, {}
    for name in filter(None, git("diff", "HEAD", "--name-only", "--no-relative", "-z").split("\0")):
        path = root / name
        recorded = path.parent in folders and ".jsonl" in path.suffixes
        if not recorded and path not in (script, out.resolve()) and path.is_file():
            with path.open("rb") as file:
                files[name] = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return {"<files>": files} | ({code.name: dict(code.parts)} if code else {})


def _edited(old: Mapping[str, dict[str, str]], new: Mapping[str, dict[str, str]]) -> list[str]:
    """A file that only one side lists was edited, whereas such code may merely not be loaded."""
    return [
        name
        for kind in old.keys() & new.keys()
        for name in sorted(old[kind].keys() | new[kind].keys())
        if old[kind].get(name) != new[kind].get(name)
        and (kind == "<files>" or (name in old[kind] and name in new[kind]))
    ]


def git(*args: str) -> str:
    try:
        return os.fsdecode(subprocess.run(["git", *args], capture_output=True).stdout).strip()
    except OSError:
        return ""


@contextmanager
def reporting(
    watcher: Watcher, total: int | None, done: int = 0
) -> Iterator[Callable[[Trial], object]]:
    """Gives the function to call with each trial as it ends."""
    if callable(watcher):
        numbers = count(done + 1)
        yield lambda trial: watcher(Progress(n := next(numbers), total and max(total, n), trial))
        return
    goal, failed = f" of {total:,}" if total else "", 0
    bar = rich.progress.Progress(
        f"trial {{task.completed:,}}{goal}, {{task.fields[failed]:,}} failed",
        rich.progress.BarColumn(),
        rich.progress.TimeRemainingColumn(),
        console=rich.console.Console(stderr=True),
        auto_refresh=False,  # its thread would not survive a process pool's fork
        redirect_stdout=False,
        redirect_stderr=False,
        speed_estimate_period=600,  # one trial may well take longer than the default
    )
    task = bar.add_task("", total=total, completed=done, failed=0)

    def advance(trial: Trial) -> None:
        nonlocal failed
        failed += not trial.passed
        bar.update(task, advance=1, failed=failed, refresh=True)

    shown = watcher or (watcher is None and sys.stderr is not None and sys.stderr.isatty())
    with bar if shown else nullcontext():  # one that was never started draws nothing
        yield advance

"""A suite: an agent, its cases, and the ways to run them."""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from sandbox import _clock
from sandbox._core.sandbox import Sandbox
from sandbox._errors import SandboxError
from sandbox._modes import MODE_VARIABLE, Mode, resolve_http, resolve_mode
from sandbox._protocols import World
from sandbox.faults import Fault
from sandbox.scoring._check import require_function
from sandbox.scoring._run import Check
from sandbox.suite._cases.case import (
    Case,
    WorldFactory,
    as_meta,
    as_names,
    check_world,
    require_positive,
)
from sandbox.suite._rescore import rescore
from sandbox.suite._results.gate import Until, check_max_cost
from sandbox.suite._results.results import Results
from sandbox.suite._results.trial import load_meta, save_meta
from sandbox.suite._running.cassettes import CaseCassette, file_name
from sandbox.suite._running.loop import Lifespan
from sandbox.suite._running.plan import Setup
from sandbox.suite._running.run import Watcher, claimed, header_for, keep_old, run_trials
from sandbox.suite._running.workers import Workers
from sandbox.suite._running.worlds import WorldSlot
from sandbox.suite._sweep import breaking
from sandbox.suite._sweep.audit import Audit, audit
from sandbox.suite._sweep.cells import FaultSweep, as_faults
from sandbox.suite._sweep.sweep import SWEEP, Sweep, Unit
from sandbox.suite._text import listed

HOLDOUT = "holdout"

File = str | os.PathLike[str]
Names = str | Collection[str]


class Suite:
    """Cases to run many times, each time in a fresh sandbox.

    `run(case, box)` plays one trial, sync or async, and returns the answer or a `Reply`. `world`
    is a factory, whose worlds the suite closes, or a world that the trials take turns with.
    `cassettes` is a folder with one cassette a case. `meta` (a model, a prompt version) goes into
    the results. `abstained` is a check or a judge that holds where a failed trial's answer is an
    honest "I could not". The rest goes to `Sandbox`.

    All the async trials of a process share one event loop. `lifespan()` gives a context manager,
    sync or async, which is entered on it before the first trial and left when the process ends.
    """

    def __init__(
        self,
        name: str,
        run: Callable[[Case, Sandbox], Any],
        cases: Iterable[Case],
        *,
        world: World | WorldFactory | None = None,
        cassettes: File | None = None,
        meta: Mapping[str, Any] | None = None,
        abstained: Check | None = None,
        lifespan: Lifespan | None = None,
        **sandbox_options: Any,
    ) -> None:
        if not isinstance(name, str) or not callable(run):
            raise TypeError("A suite takes its name, then a function run(case, box), then cases.")
        check_world(world, f"Suite {name!r}")
        if abstained is not None:
            require_function("abstained=", abstained, "a check, fn(run), or a Judge")
        self.name, self._abstained, self._lifespan = name, abstained, lifespan
        self.cases = _checked_cases(cases)
        self.cassettes = None if cassettes is None else Path(cassettes)
        self.meta = as_meta(meta, f"Suite {name!r}")
        self._run, self._world = run, world
        self._mode: str | None = sandbox_options.pop("mode", None)
        self._options = _checked_options(sandbox_options)
        # Two suites may have one name, so a cassette also says where this one is made.
        maker = sys._getframe(1).f_code
        place = f"{Path(maker.co_filename).name}:{maker.co_name}".removesuffix(":<module>")
        self._signature = f"{name} in {place}"
        self._opened: dict[str, CaseCassette] = {}  # by the last run

    def run(
        self,
        trials: int = 1,
        *,
        mode: Mode | str | None = None,
        executor: Executor | None = None,
        out: File | None = None,
        resume: bool = False,
        tags: Names = (),
        ids: Names = (),
        meta: Mapping[str, Any] | None = None,
        progress: Watcher = None,
        timeout: float | None = None,
        max_steps: int | None = 1000,
        max_cost: float | None = None,
        until: Results | Until | None = None,
    ) -> Results:
        """Run each case `trials` times, here or on `executor`.

        Each trial is written to `out` as it ends, and `resume` runs only those that it lacks.
        `tags` and `ids` select cases, and `meta` adds to the suite's. `progress` is a function of
        a `Progress`, or `False` for none of the bar that a terminal gets. A trial that goes past
        `timeout` seconds or `max_steps` calls is an error.

        Once its trials have cost `max_cost`, the run begins no more, and can be resumed. With a
        baseline as `until`, it goes in rounds, and stops once the rest could hardly fail the gate.
        """
        require_positive("trials", trials)
        if resume and out is None:
            raise SandboxError("resume needs the file to resume from. Pass out= too.")
        if not isinstance(until, Results | Until | None):
            raise TypeError("until= takes a baseline's Results, such as Results.load(path).")
        check_max_cost(max_cost)
        cases = self._select(tags, ids)
        setup = self._setup(mode, meta, timeout, max_steps)
        mode, http = self._modes(mode or self._mode)
        self._opened = {case.id: CaseCassette(self._path(case), mode, http) for case in cases}
        known = {"suite": self.name, "mode": mode, "selected": bool(tags or ids)}
        with closing(Workers(setup, executor, cases)) as workers:
            return run_trials(
                header_for(workers, cases, self._opened, trials_per_case=trials, **known),
                self._signature,
                workers,
                cases,
                self._opened,
                out=None if out is None else Path(out).absolute(),
                resume=resume,
                progress=progress,
                max_cost=max_cost,
                until=Until(until) if isinstance(until, Results) else until,
            )

    def sweep(
        self,
        faults: Iterable[Fault] | None = None,
        *,
        mode: Mode | str | None = None,
        executor: Executor | None = None,
        out: File | None = None,
        tags: Names = (),
        ids: Names = (),
        tries: int = 3,
        progress: Watcher = None,
        timeout: float | None = None,
        max_steps: int | None = 1000,
        trials: int = 1,
        external: bool = False,
        depth: int = 1,
        requests: bool = False,
        keep: bool = False,
    ) -> Sweep:
        """Break each call of each case's first passing run, in `tries`, with each fault in turn.

        The default faults are an empty result, an error, a timeout, a rate limit and a cut to 100
        characters. A write also has its reply lost. `depth=2` also breaks each call that a recovery
        added, and `requests` the agent's requests and those of tools to a `ServiceWorld`.

        Each cell gets `trials` trials, and one that fails gets more, beside unfaulted controls. A
        new external call ends its cell, unless `external` allows it. A case with a world is swept
        in `extend` mode, on a copy of its cassette. `keep` adds the runs that failed to the
        cassette itself, so that their `inject` lines replay offline.
        """
        require_positive("trials", trials)
        if keep and self._modes(mode or self._mode)[0] == "live":
            raise SandboxError("keep needs a suite that uses its cassettes=, and this one is live.")
        chosen = as_faults(faults, depth, requests)
        setup = self._setup(mode, None, timeout, max_steps)
        setup = replace(setup, notes_requests=requests, keeps_failures=keep)
        with self._sweeping(setup, progress, external, executor, out) as sweeper:
            runs, skipped = sweeper.find_passing(self._copies(mode, tags, ids), tries)
            cells = FaultSweep(sweeper, chosen, trials, depth).cells(runs)
            return self._swept(runs, skipped, out, cells=cells)

    def sweep_budget(
        self,
        unit: Unit = "chars",
        *,
        tool: str = "*",
        count: Callable[[str], int] | None = None,
        mode: Mode | str | None = None,
        executor: Executor | None = None,
        out: File | None = None,
        tags: Names = (),
        ids: Names = (),
        tries: int = 3,
        progress: Watcher = None,
        timeout: float | None = None,
        max_steps: int | None = 1000,
        external: bool = False,
    ) -> Sweep:
        """Find the size, in `unit`, that `tool`'s results can be cut to before each case fails.

        `"tokens"` needs your `count(text)`. The other options are those of `sweep`.
        """
        cut_to = breaking.budget_of(tool, unit, count)
        setup = self._setup(mode, None, timeout, max_steps)
        with self._sweeping(setup, progress, external, executor, out) as sweeper:
            runs, skipped = sweeper.find_passing(self._copies(mode, tags, ids), tries)
            thresholds, unsettled = breaking.sweep_budget(sweeper, runs, unit, cut_to)
            return self._swept(runs, skipped | unsettled, out, thresholds=tuple(thresholds))

    def audit(
        self,
        *,
        mode: Mode | str | None = None,
        tags: Names = (),
        ids: Names = (),
        tries: int = 3,
        progress: Watcher = None,
        max_steps: int | None = 1000,
    ) -> Audit:
        """Test the chains: score each case's first passing run again with one thing made wrong.

        A write is dropped, repeated or borrowed from another case, and run for real on the world;
        or the answer is left out. The agent is called only to find the passing run, as in `sweep`.
        """
        runs, unproven, setup = [], dict[str, str](), self._setup(mode, max_steps=max_steps)
        with self._sweeping(setup, progress, external=True) as sweeper, ExitStack() as worlds:
            player = sweeper.workers.player
            slots: dict[object, WorldSlot] = {}  # a run's tools are of use only with its world
            for case, cassette in self._copies(mode, tags, ids):
                key = (id(setup.world_of(case)), cassette.now)
                player.worlds = slots.setdefault(key, WorldSlot())
                worlds.callback(player.worlds.close)
                passing, why_not = sweeper.find_passing([(case, cassette)], tries)
                runs += [player.last] if passing and player.last else []
                unproven |= why_not
            return audit(self.name, runs, unproven)

    def rescore(self, results: Results) -> Results:
        """Score saved trials by today's chains, with no agent, model or tool.

        A judge, or a check that needs the live world, keeps its verdict if it is unchanged, and
        otherwise breaks the trial. Cases that the suite no longer has are left out.
        """
        if not isinstance(results, Results):
            raise TypeError(f"rescore takes Results, such as Results.load(path), not {results!r}.")
        cases = [case for case in self.cases if case.id in results.cases]
        if not cases:
            raise SandboxError(
                f"These results hold no case of suite {self.name!r}. Check the path."
            )
        return rescore(results, cases, self._setup())

    def __repr__(self) -> str:
        return f"<Suite {self.name!r} of {len(self.cases)} cases>"

    def _select(self, tags: Names, ids: Names) -> list[Case]:
        tags, ids = as_names(tags), as_names(ids)
        _require_known("tag", tags, {tag for case in self.cases for tag in case.tags})
        _require_known("id", ids, {case.id for case in self.cases})
        cases = [
            case
            for case in self.cases
            if (not ids or case.id in ids)
            and (not tags or any(tag in case.tags for tag in tags))
            and (HOLDOUT not in case.tags or HOLDOUT in tags or ids)
        ]
        if not cases:
            raise SandboxError(
                f"Suite {self.name!r} selects no case of its {len(self.cases)}, so it would prove "
                f"nothing. A case must fit both ids and tags, and one tagged {HOLDOUT} runs only "
                "when that tag or its id is given."
            )
        return cases

    def _setup(
        self,
        mode: str | None = None,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        max_steps: int | None = None,
    ) -> Setup:
        if max_steps is not None:
            require_positive("max_steps", max_steps)
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise SandboxError(f"timeout takes a number of seconds above 0, not {timeout!r}.")
        meta = self.meta | as_meta(meta, f"Suite {self.name!r}")
        unsaid = self.cassettes is None and not (mode or self._mode)
        limits = (timeout, max_steps, unsaid and os.environ.get(MODE_VARIABLE) == "replay")
        given = (self._run, self._world, self._options, meta, self._abstained, self._lifespan)
        return Setup(*given, *limits)

    def _modes(self, mode: str | None) -> tuple[Mode, Mode]:
        """The tools' mode, and that of the model's requests."""
        has_cassette, http = self.cassettes is not None, self._options.get("http", False)
        tools = resolve_mode(mode, has_cassette=has_cassette)
        return tools, resolve_http(http, tools, has_cassette=has_cassette)

    def _path(self, case: Case) -> Path | None:
        return self.cassettes and self.cassettes / file_name(case.id)

    def _copies(self, mode: str | None, tags: Names, ids: Names) -> list[tuple[Case, CaseCassette]]:
        copies = []
        for case in self._select(tags, ids):
            path = self._path(case)
            # Without a world, extend would reach real systems, so that has to be asked for.
            has_world = case.world is not None or self._world is not None
            tools, http = self._modes(mode or ("extend" if path and has_world else self._mode))
            if http == "replay" and mode is None and self._options.get("http") is True:
                http = self._modes("extend")[1]  # a fault is bound to lead to a new request
            copies.append((case, CaseCassette(path, tools, http, keep=False)))
        return copies

    @contextmanager
    def _sweeping(
        self,
        setup: Setup,
        progress: Watcher,
        external: bool,
        executor: Executor | None = None,
        out: File | None = None,
    ) -> Iterator[breaking.Sweeper]:
        with (
            nullcontext() if out is None else claimed(Path(out), SWEEP),
            closing(Workers(setup, executor, self.cases)) as workers,
            closing(breaking.Sweeper(workers, progress, external)) as sweeper,
        ):
            yield sweeper

    def _swept(
        self, runs: list[breaking.Attempt], skipped: dict[str, str], out: File | None, **found: Any
    ) -> Sweep:
        passing = {run.case.id: run.trial for run in runs if run.case.id not in skipped}
        setup = self._setup()
        meta = load_meta(save_meta(self.meta, setup.coder(), setup.redactor()), setup.coder())
        sweep = Sweep(self.name, passing, skipped=skipped, meta=meta, **found)
        if out is not None:
            keep_old(Path(out))
            sweep.save(out)
        return sweep


def _checked_cases(given: Iterable[Case]) -> tuple[Case, ...]:
    if isinstance(given, str | os.PathLike):
        raise TypeError(f"A suite takes cases, not their file. Pass load_cases({str(given)!r}).")
    cases, seen = tuple(given), dict[str, str]()
    for case in cases:
        if not isinstance(case, Case):
            raise TypeError(f"A suite takes a Case for each task, not a {type(case).__name__}.")
        name = file_name(case.id).lower()  # as some file systems see it
        if name in seen:
            raise SandboxError(
                f"The cases {seen[name]!r} and {case.id!r} would share a cassette. Rename one."
            )
        seen[name] = case.id
    return cases


def _checked_options(options: dict[str, Any]) -> dict[str, Any]:
    allowed = set(inspect.signature(Sandbox).parameters) - {"cassette", "trial"}
    if unknown := set(options) - allowed:
        names = ", ".join(sorted(allowed | {"cassettes", "meta", "abstained", "lifespan"}))
        raise TypeError(f"A suite has no option {min(unknown)}=. It has {names}.")
    options = {n: tuple(v) if isinstance(v, Iterator) else v for n, v in options.items()}
    if options.get("now") is not None:
        options["now"] = _clock.normalize(options["now"])
    Sandbox("unopened.jsonl", mode="live", **options)  # a wrong one fails here, not in every trial
    return options


def _require_known(noun: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            nearest = get_close_matches(str(name), known, 3, cutoff=0)
            hint = f" The nearest: {listed(nearest)}." if nearest else ""
            raise SandboxError(f"The {noun} {name!r} selects no case.{hint}")

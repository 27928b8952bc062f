"""Testing the tests: a passing run is scored again with one thing made wrong."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from sandbox._core.call import Policy
from sandbox._core.sandbox import Session, session_of
from sandbox._core.tools import PendingCall
from sandbox._core.upkeep import call_of
from sandbox._core.wrap import aoutcome_of, outcome_of
from sandbox._errors import Halt, SandboxError
from sandbox._text import clip, one_line, plural
from sandbox._trace import Step, Trace
from sandbox.scoring import Judge, Message, Run, Verdict
from sandbox.scoring._run import Check, place
from sandbox.suite._running import control
from sandbox.suite._running.play import OpenTrial
from sandbox.suite._sweep.judging import landed

_Writes = dict[str, dict[str, tuple[str, Step]]]  # by tool and by call, with its case

_BORROWED = 3  # for each tool, so that the work grows with the cases and not with their pairs


@dataclass(frozen=True, slots=True)
class Mutant:
    """A passing run of `case`, made wrong as `description` says."""

    case: str
    description: str

    def __str__(self) -> str:
        return one_line(f"{self.case}: {self.description}")


@dataclass(frozen=True, repr=False)
class Audit:
    """Of the mutants that were `tried`, the `survivors` changed the outcome and still passed.

    `skipped` holds those that could not be tried, and `unproven` the cases that gave no passing
    run to start from, each with its reason. `print(audit)` lists all three.
    """

    suite: str
    tried: int = 0
    survivors: tuple[Mutant, ...] = ()
    skipped: tuple[Mutant, ...] = ()
    unproven: tuple[Mutant, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether something was tried, nothing survived and each case had a passing run."""
        return bool(self.tried) and not (self.survivors or self.unproven)

    def __repr__(self) -> str:
        return f"<Audit of {self.suite!r}: {self._totals()}>"

    def __str__(self) -> str:
        groups = {"Survived": self.survivors, "Not tried": self.unproven + self.skipped}
        lines = [f"{heading}, {mutant}" for heading, found in groups.items() for mutant in found]
        return "\n".join([f"{one_line(self.suite)}: {self._totals()}", *lines])

    def _totals(self) -> str:
        return f"{len(self.survivors):,} of {plural(self.tried, 'mutant')} survived"


class _Variant(NamedTuple):
    """The passing run's steps from `start` to `end` give way to `steps`."""

    description: str
    start: int = 0
    end: int = 0
    steps: tuple[Step, ...] = ()
    silent: bool = False


def audit(suite: str, runs: Sequence[OpenTrial], unproven: dict[str, str]) -> Audit:
    writes: _Writes = defaultdict(dict)
    for run in runs:
        for step in filter(landed, run.box.trace):
            writes[step.tool].setdefault(_spelled(step, run), (run.plan.case.id, step))
    tried, survivors, skipped = 0, list[Mutant](), list[Mutant]()
    for run in runs:
        case, intact = run.plan.case.id, None
        for variant in _variants(run, writes):
            try:
                if not variant.silent:
                    intact = intact or _intact(run)
                passed, state = _play(run, variant)
            except SandboxError as error:
                reason = run.session.redactor.text(str(error)).partition("\n")[0]
                skipped.append(Mutant(case, f"{variant.description}: {reason}"))
                continue
            tried += 1
            if passed and (variant.silent or state != intact):
                survivors.append(Mutant(case, variant.description))
    reasons = tuple(Mutant(*item) for item in unproven.items())
    return Audit(suite, tried, tuple(survivors), tuple(skipped), reasons)


def _variants(run: OpenTrial, writes: _Writes) -> Iterator[_Variant]:
    steps, own = list(run.box.trace), set()
    for index, step in enumerate(steps):
        if landed(step):
            own.add(call := _spelled(step, run))
            yield _Variant(f"{call} dropped", index, index + 1)
            yield _Variant(f"{call} repeated", index, index + 1, (step, step))
    for calls in writes.values():
        others = ((call, *found) for call, found in calls.items() if call not in own)
        for call, case, step in islice(others, _BORROWED):
            yield _Variant(f"{call} borrowed from {case}", len(steps), len(steps), (step,))
    if run.reply and run.reply.answer not in (None, ""):
        yield _Variant("no answer", silent=True)


def _intact(run: OpenTrial) -> str:
    """The state that the run's own calls lead to."""
    if run.box.world is None:
        raise SandboxError("there is no world to run it in")
    passed, state = _play(run, _Variant(""))
    if not passed:
        raise SandboxError("the run's own calls no longer pass without the agent")
    return state


def _play(run: OpenTrial, variant: _Variant) -> tuple[bool, str]:
    """Whether the chain passes, and the state of the world. Only writes are made again."""
    old, case, reply = run.session, run.plan.case, run.reply
    assert reply is not None
    steps, made = list(old.trace), [each.call for each in old.pipeline.path.history]
    external = control.external_tools(old) - {call.tool.name for call in made if call.exchanges}
    for step in (*steps[variant.start : variant.end], *variant.steps):
        if step.tool in external:
            raise SandboxError(f"{step.tool} is external, so it is never run again")
    messages = _moved(place(reply.messages, steps), variant)
    steps[variant.start : variant.end] = variant.steps
    options = {**run.setup.options, "http": False, "now": old.now}
    box = control.TrialSandbox(Policy(halts=True, blocks_external=True), world=old.world, **options)
    session = session_of(box)
    with box:
        for tool in old.tools.values():
            session.admit(tool)
        for set_up in old.set_ups:
            if inspect.iscoroutine(begun := session.arrange(*set_up)):
                run.wait(begun)
        for index, step in enumerate(steps):
            if old.world is not None and landed(step) and step.tool not in external:
                _make(step, session, made, run)
                steps[index] = box.trace[-1]
        reply = replace(reply, answer=None) if variant.silent else reply
        trace = Trace._of_run(lambda: steps, old.coder, old.redactor, session)
        scored = Run(trace, reply.answer, reply=reply, input=case.input, messages=messages)
        scored._wait = run.wait  # type: ignore[method-assign]

        def decide(name: str, check: Check, run: Run) -> bool | Verdict:
            """A judge that would see nothing new is not asked again."""
            unmoved = isinstance(check, Judge) and not (check.show_trace or variant.silent)
            return unmoved or check(run)

        try:
            passed = case.chain._score(scored, decide).passed
        except SandboxError:
            raise
        except Exception:  # a check that chokes on the mutant has not let it through
            passed = False
        return passed, control.end_state(session) or ""


def _make(step: Step, session: Session, made: list[PendingCall], run: OpenTrial) -> None:
    """As the run `made` that call, or the tool's last: for the same user, with the same replies."""
    if step.tool not in session.tools:
        raise SandboxError(f"there is no tool named {step.tool}")
    pipeline, alike = session.pipeline, [each for each in made if each.tool.name == step.tool]
    call = call_of(session.tools[step.tool], dict(step.args), {}, pipeline.keys)
    pipeline.keys.identify(call)
    same = [each for each in alike if each.redacted == call.redacted]
    if same and same[0].exchanges:
        call.exchanges, call.again = same[0].exchanges, True
    try:
        with pipeline.surroundings.memory.rewinding() as back_to:
            if alike and (moment := (same or alike)[-1].moment):
                back_to(moment)
            if "async" in call.kind:
                run.wait(aoutcome_of(pipeline, call))
            else:
                outcome_of(pipeline, call)
    except Halt as halt:
        raise SandboxError(str(halt.__cause__ or "it was stopped")) from None


def _moved(messages: Sequence[Message], variant: _Variant) -> list[Message]:
    """Each message keeps its place among the steps that remain."""
    shift = len(variant.steps) - (variant.end - variant.start)
    moved = [
        replace(each, step=each.step + shift) if each.step and each.step > variant.start else each
        for each in messages
    ]
    return moved[:-1] if variant.silent and moved and moved[-1].role == "assistant" else moved


def _spelled(step: Step, run: OpenTrial) -> str:
    args = ", ".join(f"{name}={value!r}" for name, value in step.args.items())
    return f"{step.tool}({clip(run.session.redactor.text(args), 200)})"

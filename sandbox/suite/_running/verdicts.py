"""What checks said of an end state, kept in the cassette so that a replay needs no world.

A verdict is served only if all that went into it is the same. Else the world is caught up, and the
check is run.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, cast

import msgspec
from msgspec import Raw, structs

from sandbox._cassette.format import Line
from sandbox._codec.stored import ABSENT, parse
from sandbox._core.sandbox import Session
from sandbox._errors import SandboxError, run_with
from sandbox._text import clip
from sandbox._trace import save_steps, save_value
from sandbox._watch.surroundings import Sources
from sandbox.scoring import Judge, Run, Verdict
from sandbox.scoring._chain import _as_verdict
from sandbox.scoring._check import Ready
from sandbox.scoring._run import Check, Said
from sandbox.scoring._spelling import exact, label
from sandbox.suite._results.trial import save_text

_WORLD = {"world", "changes"}
_NO_INPUT = {*_WORLD, "_redact", "_wait", "__class__"}  # of a run's attributes
_GROUNDS = {"check", "seed", "volatile", "files"}  # what else a verdict rests on
_VALUE = re.compile(
    r"""(?<![^\Wb])(['"])(?:[a-z_]{0,10}\1|\w+\1:|((?:\\.|[^\\])*?)\1)"""  # but no word or field
    r"|\b(\w*\d\w{6,}|[\w.+-]{1,64}@[\w.-]+)"  # a long number, a key or an address
)

_encode = msgspec.json.encode


class Verdicts:
    """One trial's. It has `used` some of the cassette's and, if it `stores`, has `made` more."""

    def __init__(self, session: Session, *, stores: bool) -> None:
        self.used, self.made = list[Line](), list[Line]()
        self._session, self._stores = session, stores
        self._has_looked = False  # at the world, for some check

    def decide(self, check: Check, run: Run) -> bool | Verdict:
        session, cassette = self._session, self._session.cassette
        if isinstance(check, Judge) or not (self._stores or cassette.verdicts):
            return check(run)
        stored = cassette.verdicts.get((session.state, self._name(check)), [])
        for line in (cassette.lines[at] for at in stored if session.mode in ("replay", "extend")):
            if not self._differences(line, check, run):
                self.used.append(line)
                self._has_looked = True
                with suppress(msgspec.ValidationError):  # one that was spoiled by hand is made anew
                    return msgspec.json.decode(line.result, type=Verdict)
        try:
            return self._judge(check, run, lambda: session.state)
        except SandboxError as error:
            if session.mode == "replay" and error in session.pipeline.errors:
                error.add_note(
                    "The world was needed, as the cassette has no verdict of today's check on this "
                    f"run. Store one with {run_with('extend')}."
                )
            raise

    def refresh(self, checks: Iterable[Check], new_run: Callable[[], Run]) -> None:
        """Once a refresh has run the other paths, their end states are judged again too.

        A verdict that rests on what another trial said can only stay, or go.
        """
        named = [(self._name(check), check) for check in checks]
        for state, lines in self._session.judged_states():
            for check in (check for name, check in named if name == lines[0].tool):
                run, is_due = new_run(), False
                for line in lines:
                    found = self._differences(line, check, run)
                    if line.after == state and not found & _GROUNDS - {"volatile"}:
                        self.made.append(line)
                    else:
                        is_due |= found <= _GROUNDS
                if is_due:
                    with suppress(Exception):  # a trial that comes this way will tell
                        self._judge(check, run, lambda: state)  # noqa: B023

    def _judge(self, check: Check, run: Run, state: Callable[[], str | None]) -> bool | Verdict:
        sources, read = self._sources(check), set[str]()
        watched = cast(Run, _Watched(run, read))
        if self._has_looked and sources.may_reach_world():
            _ = watched.world  # it may count on an earlier check to have caught that up
        with ExitStack() as reading:
            files = reading.enter_context(sources.reading()) if self._stores else {}
            result = check(watched)
        self._has_looked |= bool(read & _WORLD)
        if self._stores and read & _WORLD and not isinstance(result, Said):
            key, verdict = (
                self._key(check, run, read - _NO_INPUT),
                _as_verdict(result, len(run.trace)),
            )
            line = Line(self._name(check), Raw(_encode(key)), after=state(), verdict=True)
            line.digests = Raw(_encode(files, order="sorted")) if files else ABSENT
            line.result = Raw(_encode(replace(verdict, reason=self._shown(verdict, check, run))))
            self.made += [line] if all(key.values()) else []
        return result

    def _differences(self, line: Line, check: Check, run: Run) -> set[str]:
        was, files = (msgspec.json.decode(raw or b"{}") for raw in (line.args, line.digests))
        now = self._key(check, run, was.keys() - _GROUNDS)
        found = {name for name in was | now if not now.get(name) or was.get(name) != now[name]}
        return found | {"files"} if files and self._sources(check).now(files) != files else found

    def _key(self, check: Check, run: Run, read: Iterable[str]) -> dict[str, str | None]:
        """The seed is part of it, so that it holds in whichever file it comes to be."""
        session, header = self._session, self._session.cassette.header
        seed, writes = session.seed or (header and header.world), session.pipeline.path.history
        spelled = save_text(exact(check), session.redactor)
        parts = {
            "check": [spelled, sorted(self._sources(check).digests().items())],
            "seed": [seed and seed.seed, session.now],
            **{name: self._saved(run, name) for name in sorted(read)},
        }
        if own := [(w.line.id, parse(w.reworded.redacted)) for w in writes if w.reworded]:
            parts["volatile"] = own
        return {name: _digest(_encode(part)) for name, part in parts.items()}

    def _saved(self, run: Run, name: str) -> Any:
        """Redacted, so that no digest gives a secret away, and less what differs in a replay."""
        coder, redactor = self._session.coder, self._session.redactor
        if name != "trace":
            return redactor.tree(save_value(getattr(run, name, None), coder))
        steps = save_steps(run.trace, coder, redactor)
        return [structs.replace(step, source="live", seconds=0, overlaps=0) for step in steps]

    def _shown(self, verdict: Verdict, check: Check, run: Run) -> str:
        """Less the values that no call gave out, as one may be a secret that no rule knows."""
        reason = save_text(run._redact(verdict.reason), self._session.redactor)
        public = _encode([exact(check), self._saved(run, "trace")]).decode()
        return _VALUE.sub(lambda v: v[0] if (v[2] or v[3] or "") in public else "...", reason)

    def _name(self, check: Check) -> str:
        return f"check {clip(save_text(label(check), self._session.redactor), 80)}"

    def _sources(self, check: Check) -> Sources:
        own = (*check.args, *check.named.values()) if isinstance(check, Ready) else check
        return Sources(own, self._session.world, self._session.redactor)


class _Watched:
    """A run that notes which of its attributes are `read`."""

    def __init__(self, run: Run, read: set[str]) -> None:
        self._watching = run, read

    def __getattribute__(self, name: str) -> Any:
        run, read = object.__getattribute__(self, "_watching")
        read.add(name)
        return getattr(run, name)


def _digest(stored: bytes) -> str | None:
    """Two values that can't be stored would look alike."""
    return None if b'"!unstorable"' in stored else hashlib.sha256(stored).hexdigest()[:12]

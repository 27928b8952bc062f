"""The sequence of steps that a run leaves."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import overload

import msgspec

from sandbox._calls import Step
from sandbox._codec import Codec, Coder
from sandbox._errors import SandboxError
from sandbox._redaction import Redactor
from sandbox._trace.saved import SavedStep, load_step, save_steps

_HEADER = {"trace": "tool-sandbox", "format": 1}


class Trace(Sequence[Step]):
    """The steps of one run, in the order that the calls began. A sandbox's trace keeps growing."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        held = list(steps)
        self._steps: Callable[[], list[Step]] = lambda: held
        self._coder = Coder()
        self._redactor = Redactor()

    @classmethod
    def _of_run(cls, steps: Callable[[], list[Step]], coder: Coder, redactor: Redactor) -> "Trace":
        trace = cls()
        trace._steps, trace._coder, trace._redactor = steps, coder, redactor
        return trace

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> list[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        return self._steps()[index]

    def __len__(self) -> int:
        return len(self._steps())

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<Trace: {', '.join(f'{step.tool} {step.status}' for step in self) or 'no steps'}>"

    def __reduce__(self) -> tuple[type["Trace"], tuple[list[Step]]]:
        # What redacts a run stays with it, so a copy gets the steps already redacted.
        return Trace, ([load_step(saved, self._coder) for saved in self._saved()],)

    def _saved(self) -> list[SavedStep]:
        return save_steps(self, self._coder, self._redactor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the steps as JSON Lines, redacted as the cassette is."""
        data = msgspec.json.Encoder().encode_lines([_HEADER, *self._saved()])
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, types: Iterable[Codec | type] = ()) -> "Trace":
        """Read what `save` wrote. A value whose class is not at hand stays as tagged JSON."""
        number, steps, coder = 1, [], Coder(types)
        try:
            header, *texts = Path(path).read_text(encoding="utf-8-sig").split("\n")
            if msgspec.json.decode(header) != _HEADER:
                raise ValueError("not a trace of format 1; for a newer one, upgrade tool-sandbox")
            for number, text in enumerate(texts, 2):  # noqa: B007
                if text.strip():
                    steps.append(load_step(msgspec.json.decode(text, type=SavedStep), coder))
        except (OSError, ValueError, RecursionError) as error:
            raise SandboxError(f"Can't read the trace {path}, line {number}: {error}.") from None
        return cls._of_run(lambda: steps, coder, Redactor())

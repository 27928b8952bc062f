"""Reading logged runs, from a file or from what an agent hands back."""

import json
import re
import warnings
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandbox import _files
from sandbox._errors import SandboxWarning
from sandbox._text import plural
from sandbox._transcripts import pairing
from sandbox._transcripts.finding import Finder, is_entry, longest, once
from sandbox._transcripts.formats import Said, is_from_model, is_message, read_item
from sandbox._transcripts.pairing import SHAPES, LoggedCall, Transcript, TranscriptError
from sandbox._transcripts.spans import read_spans

__all__ = ["UNLOGGED", "LoggedCall", "TranscriptError", "read_messages", "read_transcripts", "said"]

UNLOGGED = "unlogged_args"  # the label of an imported step whose arguments are not known
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks


def read_transcripts(path: Path) -> list[Transcript]:
    """Every call, result and answer in the log is in a run or in its notes, or this raises."""
    if path.suffix == ".eval":
        raise TranscriptError(f"{path} is an archive. Use `inspect log convert --to json` first.")
    try:
        transcripts = _read(list(_values(_files.read_text(path))), str(path), is_log=True)
    except json.JSONDecodeError as error:
        raise TranscriptError(
            f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}). "
            "A transcript is JSON or JSON Lines in UTF-8; it may have been cut short."
        ) from None
    except ValueError as error:  # an integer too long to read, or a lost attachment
        raise TranscriptError(f"{path}: {error}.") from None
    except RecursionError:
        raise TranscriptError(f"{path} is nested too deeply to be a transcript.") from None
    if not transcripts:
        raise TranscriptError(f"{path} holds no messages and no GenAI spans. {SHAPES}")
    if lost := next((run.lost for run in transcripts if run.lost), None):
        raise TranscriptError(lost[0])
    return transcripts


def read_messages(messages: Any) -> Transcript:
    """One run: its messages, one message or response, or a framework's result that holds them."""
    spent = None
    if hasattr(messages, "to_input_list"):  # OpenAI Agents
        spent = sum(response.usage.total_tokens for response in messages.raw_responses)
        messages = messages.to_input_list()
    elif hasattr(messages, "all_messages"):  # pydantic-ai
        messages = messages.all_messages()
    if isinstance(messages, list | tuple) and not messages:
        return Transcript({})
    found = _read([messages] if is_entry(messages) else messages, "messages=", is_log=False)
    if len(found) != 1:
        held = plural(len(found), "run") if found else f"no message in a {type(messages).__name__}"
        raise TranscriptError(f"messages= takes one run's messages, and found {held}. {SHAPES}")
    found[0].tokens = spent or found[0].tokens
    return found[0]


def said(answer: object) -> str | None:
    """The assistant's last words in a message, a response, or a list of either or of their blocks.

    It is `None` for any other value, such as plain data.
    """
    entries = answer if isinstance(answer, list) else [answer]
    kinds = [e.get("type") if isinstance(e, dict) else getattr(e, "type", None) for e in entries]
    if "text" in kinds or "output_text" in kinds:
        entries = [{"role": "assistant", "content": entries}]
    parts = [part for entry in filter(is_message, entries) for part in read_item(entry).parts]
    spoken = list(filter(is_from_model, parts))
    answers = [part.text for part in spoken if isinstance(part, Said) and not part.aside]
    return ["", *answers][-1] if spoken else None


def _values(text: str) -> Iterator[Any]:
    """One JSON value, or several in a row, as in JSON Lines and a console exporter's output."""
    decode, position = json.JSONDecoder().raw_decode, 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decode(text, space.end())
        yield value


def _read(log: object, where: str, *, is_log: bool) -> list[Transcript]:
    finder = Finder()
    found = finder.runs(log, ChainMap())
    traced, of_models = read_spans(finder.spans, where)
    found = [run for run in found + of_models if not run.lone or run.calls()]
    runs, continued = longest(found)
    sent = pairing.sent_in(call for run in found for call in run.calls().values())
    transcripts, first_in = [], dict[object, int]()
    for number, run in enumerate(runs + continued, 1):  # any may hold a call that is refused
        transcript = pairing.pair(once(run, is_log), run.fields, f"{where}, run {number}", sent)
        earlier = {first_in.setdefault(key, number) for key in run.unique_ids()} - {number}
        if earlier and run.open:
            transcript.notes.append(f"it repeats calls of run {min(earlier)}")
        if number <= len(runs) and (run.parts() or transcript.notes):
            transcripts.append(transcript)
    left_out = [f"{plural(len(continued), 'run')} that another continues"] * bool(continued)
    left_out += [f"{plural(finder.unread, 'record')} with no messages"] * bool(finder.unread)
    for what in left_out:
        warnings.warn(f"{where}: left out {what}.", SandboxWarning, stacklevel=1)
    return transcripts + traced

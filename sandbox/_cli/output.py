"""Printing for people and for machines. Users' text is never markup or a terminal escape."""

import json
import re
import sys
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console, RenderableType
from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value, for machines.")]

_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str, *, line: bool = False) -> str:
    text = text.replace("\n", "\\n") if line else text
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def plain(value: object, style: str = "") -> Text:
    """`value` as text that rich will not interpret."""
    return Text(printable(str(value)), style)


def verdict(passed: bool, text: str) -> Text:
    word = ("PASS ", "bold green") if passed else ("FAIL ", "bold red")
    return Text.assemble(word, plain(text))


def stdout_aside() -> AbstractContextManager[object]:
    """What the user's code prints goes to stderr, so that stdout is the command's own."""
    return redirect_stdout(sys.stderr)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(*lines: RenderableType, stderr: bool = False) -> None:
    """Print without wrapping, so that a path or a line of code can be copied whole."""
    texts = (plain(line) if isinstance(line, str) else line for line in lines)
    console(stderr=stderr).print(*texts, sep="\n", soft_wrap=True)


def say_json(value: Any) -> None:
    # ASCII, so that neither the terminal nor its encoding can misread it.
    json.dump(msgspec.to_builtins(value, enc_hook=str), sys.stdout, indent=2)
    sys.stdout.write("\n")

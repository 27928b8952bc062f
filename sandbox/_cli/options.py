"""The options that several commands share."""

import os
import re
from typing import Annotated

import typer

from sandbox._redaction import Pseudonym, Rule, Secret

Writes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TOOL,...", help="The tools that change state, by name or glob; '' for none."
    ),
]
Ignore = Annotated[
    list[str] | None,
    typer.Option(metavar="ARGUMENT,...", help="Arguments that are left out of key and file."),
]
Redact = Annotated[
    list[str] | None, typer.Option("--redact", metavar="FIELD,...", help="Fields to redact.")
]
Pattern = Annotated[
    list[str] | None, typer.Option("--redact-pattern", metavar="REGEX", help="Text to redact.")
]
Secrets = Annotated[
    list[str] | None,
    typer.Option(
        "--secret", metavar="VARIABLE,...", help="Environment variables whose values to redact."
    ),
]
Pseudonyms = Annotated[
    list[str] | None,
    typer.Option(
        "--pseudonym", metavar="FIELD,...", help="Fields whose values become distinct digests."
    ),
]


def names(values: list[str] | None) -> list[str]:
    """The names in an option that may be repeated or comma-separated."""
    return [name for value in values or () for part in value.split(",") if (name := part.strip())]


def rules(
    fields: list[str] | None,
    patterns: list[str] | None,
    secrets: list[str] | None,
    pseudonyms: list[str] | None,
) -> list[Rule]:
    return [
        *names(fields),
        *map(_pattern, patterns or ()),
        *(Secret(name, variable(name, "--secret")) for name in names(secrets)),
        *map(Pseudonym, names(pseudonyms)),
    ]


def variable(name: str, option: str) -> str:
    if not os.environ.get(name):
        # The name is not shown, in case it is the secret itself.
        raise typer.BadParameter(
            "it takes the name of an environment variable that is set", param_hint=option
        )
    return os.environ[name]


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise typer.BadParameter(f"{text!r}: {error}", param_hint="--redact-pattern") from None

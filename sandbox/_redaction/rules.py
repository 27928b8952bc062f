"""What users pass as `redact=`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from sandbox._errors import SandboxError


@dataclass(frozen=True, slots=True)
class Secret:
    """A literal value to redact wherever it appears. `name` labels its placeholder.

    A value of `None` or `""`, as from an unset environment variable, redacts nothing.
    """

    name: str
    value: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class Pseudonym:
    """A field of personal data whose values must stay distinct.

    Each value becomes a digest of itself, so someone who guesses a value can confirm the guess.
    """

    field: str


Rule = str | re.Pattern[str] | Secret | Pseudonym


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    pseudonym: bool = False


CREDENTIAL = Field("credential")
PATTERN = Field("pattern")

# A value ends at the next setting, or calls that differ only there would share a key.
_NEXT = r"[\w-][\w -]{0,64}=[^=]"

Path = tuple[object, ...]  # the keys that lead to a value


class Rules:
    """The rules, sorted by kind."""

    def __init__(self, rules: Rule | Iterable[Rule]) -> None:
        self.secrets: list[Secret] = []
        self.patterns: list[re.Pattern[str]] = []
        self.fields: dict[str, Field] = {}
        for rule in [rules] if isinstance(rules, str | re.Pattern | Secret | Pseudonym) else rules:
            match rule:
                case str() if _fold(rule):
                    self.fields.setdefault(_fold(rule), Field(rule))
                case Pseudonym(field=str() as name) if _fold(name):
                    self.fields[_fold(name)] = Field(name, pseudonym=True)
                case re.Pattern() if isinstance(rule.pattern, str):
                    self.patterns.append(rule)
                case Secret(name=str(), value=str() | None):
                    self.secrets.append(rule)
                case _:
                    raise SandboxError(
                        f"redact= can't use this {type(rule).__name__}. Pass field names, "
                        "re.compile(text), Secret(name, text) or Pseudonym(field)."
                    )
        self.field_in_text = _field_in_text(self.fields) if self.fields else None
        self._dots = max((name.count(".") for name in self.fields), default=0)

    def field(self, path: Path) -> Field | None:
        """The rule for the last key of `path`, however spelled: `api_key`, `apiKey`, `API-Key`."""
        if not self.fields or type(path[-1]) is not str:
            return None
        found = self.fields.get(name := _fold(path[-1]))
        for parent in path[-2 : -2 - self._dots : -1]:
            found = self.fields.get(name := f"{_fold(str(parent))}.{name}", found)
        return found


def _fold(name: str) -> str:
    return name.replace("_", "").replace("-", "").casefold()


def _field_in_text(fields: Iterable[str]) -> re.Pattern[str]:
    """Finds a field's value in JSON, a printed dict or object, a URL, a cookie or a setting."""
    name = "|".join("[_-]?".join(map(re.escape, field)) for field in fields)
    return re.compile(
        rf"""(?:["'](?P<key>{name})["']\s*:\s*"""
        # A quote with a separator after it closes a string, as in "?key=", and opens none.
        rf"""|(?<![\w-])(?P<keyword>{name}) ?= ?(?=b?["'][^\s,:)}}\]]))"""
        r"""(?:b?"(?P<json>(?:[^"\\]+|\\.)+)|b?'(?P<quoted>(?:[^'\\]+|\\.)+)|(?P<number>-?\d[\d.]*))"""
        rf"""|(?:(?<![^?&#;])|(?<=; ))(?P<parameter>{name})="""
        rf"""(?P<query>(?:[^&#;\s"']+|;(?=[^\s"'])(?!{_NEXT}))+)"""
        # As in a .env file or a log line, but not among the arguments of a printed call.
        rf"""|(?<=\s)(?<!, )(?P<setting>{name})=(?!(?:none|null|true|false)\b)"""
        rf"""(?P<bare>[^\s"'(<\[{{=]+?=*)(?<![,)])(?=[\s"']|\Z|[&;,]{_NEXT})""",
        re.IGNORECASE,
    )

"""What users pass as `redact=` and `reveal=`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from sandbox._errors import SandboxError
from sandbox._redaction.looks import glance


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

    Each value becomes a digest of itself, keyed by the environment's `TOOL_SANDBOX_KEY`.
    """

    field: str


Rule = str | re.Pattern[str] | Secret | Pseudonym


class Field(msgspec.Struct, frozen=True):
    """The name that a value lies under. A rule hides all of it, and any other only credentials."""

    name: str
    ruled: bool = False
    pseudonym: bool = False
    revealed: bool = False
    guessed: bool = False  # the name only lies near the value


CREDENTIAL = Field("credential")
PATTERN = Field("pattern", ruled=True)

Path = tuple[str, ...]  # the keys that lead to a value


class Rules:
    """The rules, sorted by kind."""

    def __init__(self, rules: Rule | Iterable[Rule], reveal: str | Iterable[str]) -> None:
        self.secrets: list[Secret] = []
        self.patterns: list[re.Pattern[str]] = []
        self.fields: dict[str, Field] = {}
        for rule in [rules] if isinstance(rules, str | re.Pattern | Secret | Pseudonym) else rules:
            match rule:
                case str() if _fold(rule):
                    self.fields.setdefault(_fold(rule), Field(rule, ruled=True))
                case Pseudonym(field=str() as name) if _fold(name):
                    self.fields[_fold(name)] = Field(name, ruled=True, pseudonym=True)
                case re.Pattern() if isinstance(rule.pattern, str):
                    self.patterns.append(rule)
                case Secret(name=str(), value=str() | None):
                    self.secrets.append(rule)
                case _:
                    raise SandboxError(
                        f"redact= can't use this {type(rule).__name__}. Pass field names, "
                        "re.compile(text), Secret(name, text) or Pseudonym(field)."
                    )
        self.dots = max((name.count(".") for name in self.fields), default=0)
        spelled = sorted({*self.fields, *(field.name for field in self.fields.values())})
        endings = (re.findall(r"[^_-]", name.rpartition(".")[2]) for name in spelled)
        self._endings = "|".join(
            "(?i)" + "[_-]*".join(f"\\x{{{ord(c):x}}}" for c in e) for e in endings
        )
        self.has_pseudonyms = any(field.pseudonym for field in self.fields.values())
        self.any = bool(self.fields or self.patterns or self.secrets)
        shown = [reveal] if isinstance(reveal, str) else list(reveal)
        if not all(isinstance(name, str) and _fold(name) for name in shown):
            raise SandboxError('reveal= takes the names of fields, such as reveal=["password"].')
        self._revealed = set(map(_fold, shown))
        if both := [self.fields[name].name for name in self.fields if name in self._revealed]:
            raise SandboxError(f"{both[0]} is named in both redact= and reveal=. Keep one.")

    def revealed(self, name: str) -> bool:
        return bool(self._revealed) and _fold(name) in self._revealed

    def may_name(self, raw: bytes) -> bool:
        """A quick look at JSON for the named fields."""
        return bool(self._endings) and glance(self._endings)(raw)

    def may_apply(self, raw: bytes) -> bool:
        """A quick look at JSON for the named fields and the patterns."""
        if (named := self.may_name(raw)) or not self.patterns:
            return named
        # A pattern is for one text at a time, and rows repeat theirs.
        pieces = raw.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022").split(b'"')
        numbers = re.findall(rb"-?\d{6,}", b" ".join(set(pieces[::2])))
        texts = msgspec.json.decode(b'["%b"]' % b'","'.join({*pieces[1::2], *numbers}))
        return any(any(map(pattern.search, texts)) for pattern in self.patterns)

    def field(self, key: str, path: Path = ()) -> Field | None:
        """The rule for a key under `path`, however spelled: `api_key`, `apiKey`, `API-Key`."""
        found = self.fields.get(name := _fold(key))
        for parent in path[-1 : -1 - self.dots : -1]:
            found = self.fields.get(name := f"{_fold(parent)}.{name}", found)
        return found


def _fold(name: str) -> str:
    return name.replace("_", "").replace("-", "").casefold()

"""What users pass as `redact=` and `reveal=`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from sandbox._errors import SandboxError

# A value ends at the next setting, or calls that differ only there would share a key.
NEXT_SETTING = r"[\w-][\w -]{0,64}=[^=]"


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


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    pseudonym: bool = False
    ruled: bool = True  # a rule hides all that lies under it; a telling name, only credentials
    revealed: bool = False
    guessed: bool = False  # the name only lies near the value


CREDENTIAL = Field("credential", ruled=False)
PATTERN = Field("pattern")

Path = tuple[object, ...]  # the keys that lead to a value


class Rules:
    """The rules, sorted by kind."""

    def __init__(self, rules: Rule | Iterable[Rule], reveal: str | Iterable[str]) -> None:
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
        self.dots = max((name.count(".") for name in self.fields), default=0)
        self._endings = {name.rpartition(".")[2].encode() for name in self.fields}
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
        if not self._endings:
            return False
        folded = raw.translate(None, b"_-")
        folded = folded.lower() if folded.isascii() else folded.decode().casefold().encode()
        return any(ending in folded for ending in self._endings)

    def may_apply(self, raw: bytes) -> bool:
        """A quick look at JSON for the named fields and the patterns."""
        if self.may_name(raw):
            return True
        if not self.patterns:
            return False
        # A pattern is for one text at a time, and rows repeat theirs.
        pieces = raw.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022").split(b'"')
        numbers = re.findall(rb"-?\d{6,}", b" ".join(set(pieces[::2])))
        texts = msgspec.json.decode(b'["%b"]' % b'","'.join({*pieces[1::2], *numbers}))
        return any(any(map(pattern.search, texts)) for pattern in self.patterns)

    def field(self, path: Path) -> Field | None:
        """The rule for the last key of `path`, however spelled: `api_key`, `apiKey`, `API-Key`."""
        if not self.fields or type(path[-1]) is not str:
            return None
        found = self.fields.get(name := _fold(path[-1]))
        for parent in path[-2 : -2 - self.dots : -1]:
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
        rf"""(?P<query>(?:[^&#;\s"']+|;(?=[^\s"'])(?!{NEXT_SETTING}))+)"""
        # As in a .env file or a log line, but not among the arguments of a printed call.
        rf"""|(?<=\s)(?<!, )(?P<setting>{name})=(?!(?:none|null|true|false)\b)"""
        rf"""(?P<bare>[^\s"'(<\[{{=]+?=*)(?<![,)])(?=[\s"']|\Z|[&;,]{NEXT_SETTING})""",
        re.IGNORECASE,
    )

"""The credentials that text names: `password=...` in all its spellings."""

import json
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote_plus

from sandbox._redaction import names
from sandbox._redaction.labels import name_of
from sandbox._redaction.names import NAME_END, SCHEME, STEMS, is_random, is_stand_in, test_for
from sandbox._redaction.rules import Field, Rules


class Found(NamedTuple):
    start: int
    end: int
    field: Field
    value: str  # without its escapes
    is_number: bool = False  # in JSON, where its placeholder needs quotes


_LONG = 1_000
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
# A value ends at the next setting, or calls that differ only there would share a key.
_NEXT_SETTING = r"[\w-][\w %:.\[\]-]{0,64}=[^=]"
# The first word of a name that a space, a colon or a bracket cuts in two.
_QUALIFIER = re.compile(
    r"(?i)\b(?:api|access|secret|private|signing|auth|refresh|session|prior|work|return|payment"
    r"|travel|page|next|public|primary|foreign|trade|top|forgot|has|boarding)\]?[ :\[]$"
)
_SOURCE = re.compile(
    r"(?m)^[ \t]*(?:(?:async )?def \w+\(|class \w+[(:]|import [\w.{*]|from [\w.]+ import |return\b"
    r"|(?:const|let|var|func|function) [\w({]|self\.\w)"
)
_CODE = r"[A-Za-z_]\w*(?:(?:\.[A-Za-z_]\w*)+|(?=[(\[]))(?:[(\[].*)?|[(\[{`].*"
_ATTRIBUTE = r"(?:self|os|args|request|settings|config|process|env)\.|[\w.]*[(\[]$"
_WORD = re.compile("[A-Z]?[a-z]{5,}")
_ELIDED = re.compile(r"[\w-]{0,8}\.\.\.`?")  # as in a manual's sk-...
_JARGON = r"(?i)(?:sha|md|base|utf|pbkdf|argon|oauth|aes|rsa|[hr]s|x|v)-?\d.*|[\d.-]+[a-z-]*"
_BETWEEN_RECORDS = re.compile(r"[{}()]|/>|\n[ \t]*(?:- |\n)|<(?!/|name|key|\w*value|string)")


@cache
def _patterns() -> list[re.Pattern[str]]:
    """A name's end; and what follows it in a URL, in a cookie's header and anywhere else."""
    quoted = (
        # A quote with a separator after it closes a string, as in "?key=", and opens none.
        r"""[bNE]?(?=["'][^\s,:)}\]])"""
        r"""(?:"(?P<json>(?:[^"\\\n]+|\\.)++)|'(?P<quoted>(?:[^'\\\n]+|\\.|'')++))"""
    )
    value = (
        rf"""(?:["']?\]?(?:: \w+(?= =))?[ \t]*+(?::=?|=[=>]?)\s*|(?: is| to)? |\(){quoted}"""
        r"""|["']\s?:\s*(?P<number>\d+)(?![\w.])"""
        r"""|\\+":\s*\\+"(?P<escaped>[^"\\]+)"""
        r"|>(?:<!\[CDATA\[)?(?P<element>[^<>\n]{1,1024}?)(?:\]\]>)?</"
        r"""|"?(?:;.{0,200})?\r?\n(?:[\w-]+: .{0,200}\n){0,3}\r?\n(?P<part>.+?)\r?\n--"""
        r"""|/(?P<segment>[\w.~=-]{16,}+)"""
        rf"""|=(?P<bare>[^\s"'=][^\s"']*?)(?=[\s"']|\Z|\\+[nr"]|[&;,]{_NEXT_SETTING})"""
        r"""|(?:\**:\**(?: [|>][+-]?\r?\n)?[ \t]+|(?<=(?<![\w:./])[Pp]assword):"""
        r"""| +=? *|(?: for \S{1,64})?(?: is| was| to|):? )"""
        rf"""(?!(?:is|was|to|for):? )`?(?P<loose>(?:{SCHEME})?[^\s"'<>\\`]{{3,1024}}+)"""
    )
    patterns = (
        rf"""(?i)(?:{NAME_END}|value|<string)(?:\]|%5D)?(?=["'\s:=>(/*\\;])""",
        rf"""=(?P<query>[^&#;\s"'<>\\]++)|{value}""",
        rf"""[:=] ?(?P<cookies>[\w.-]+=[^\r\n"'\\]++)|{value}""",
        value,
    )
    return [*map(re.compile, patterns)]


def ruled_in(text: str, rules: Rules) -> Iterator[Found]:
    """The values of a rule's field in JSON, a printed dict or object, a URL or a setting."""
    name = "|".join("[_-]?".join(map(re.escape, field)) for field in rules.fields)
    pattern = (
        rf"""(?i)(?:["'](?P<key>{name})["']\s*:\s*"""
        rf"""|(?<![\w-])(?P<keyword>{name}) ?= ?(?=b?["'][^\s,:)}}\]]))"""
        r"""(?:b?"(?P<json>(?:[^"\\]+|\\.)+)|b?'(?P<quoted>(?:[^'\\]+|\\.)+)|(?P<number>-?\d[\d.]*))"""
        rf"""|(?:(?<![^?&#;])|(?<=; ))(?P<param>{name})="""
        rf"""(?P<query>(?:[^&#;\s"']+|;(?=[^\s"'])(?!{_NEXT_SETTING}))+)"""
        # As in a .env file or a log line, but not among the arguments of a printed call.
        rf"""|(?<=\s)(?<!, )(?P<setting>{name})=(?!(?:none|null|true|false)\b)"""
        rf"""(?P<bare>[^\s"'(<\[{{=]+?=*)(?<![,)])(?=[\s"']|\Z|[&;,]{_NEXT_SETTING})"""
    )
    for found in re.finditer(pattern, text):
        field = rules.field(
            "".join(filter(None, found.group("key", "keyword", "param", "setting")))
        )
        if field and (form := found.lastgroup):
            yield Found(*found.span(form), field, _unescape(found[form], form), form == "number")


def named_in(text: str) -> Iterator[Found]:
    ends, in_url, in_cookie, elsewhere = _patterns()
    is_source, done = cache(lambda: bool(_SOURCE.search(text))), 0
    for end in (found.end() for found in ends.finditer(text)):
        if end < done:
            continue
        head = text[max(0, end - 80) : end]
        is_query = head.rstrip(_NAME_CHARACTERS + ":%+[]").endswith(("?", "&", ";", "#"))
        before, name = _name_at_end(unquote_plus(head).removesuffix("]"))
        if is_query and name.lower() == "signature":
            name = "url_signature"  # elsewhere it is a person's, or a model's own
        elif not test_for(name) and name.lower().endswith(("value", "string")):
            name = _name_of_record(text, end)
        if not test_for(name):
            continue
        pattern = in_cookie if "cookie" in name.lower() else in_url if is_query else elsewhere
        if not (found := pattern.match(text, end)) or not (form := found.lastgroup):
            continue
        start, written = found.start(form), found[form]
        if len(written) > _LONG and form not in ("json", "quoted"):
            done = found.end()  # or each name inside it would cost its length again
        separator = text[end:start]
        if form in ("bare", "loose"):
            ends_line = text[found.end() : found.end() + 2].strip(" \r") in ("", "\n", "#")
            ends_line |= text[found.end() : found.end() + 1] == "\n"
            written = _unquoted(before, name, separator, written, is_source(), ends_line)
        elif form == "segment":
            written *= is_random(written) and not name.lower().endswith("s")
        elif form in ("json", "quoted") and not re.search("[:=]", separator):
            written *= _is_said(before, name, separator, written)
        elif form != "number" and (len(written) < 4 or name.lower() in written.lower()):
            written *= not is_source()  # there it is a code, or the name of a setting
        is_base64 = "+" in written and is_random(written)  # in a connection string, not a URL
        value = written if is_base64 else _unescape(written, form)
        for left, right in names.secrets_in(name, value):
            span = (left, right) if value == written else (0, len(written))
            done = start + span[1]
            secret = value[left:right] if value == written else value
            yield Found(start + span[0], done, Field(name.lstrip("-.")), secret, form == "number")


def _name_at_end(head: str) -> tuple[str, str]:
    """What comes before the name that `head` ends in, and that name."""
    before = head.rstrip(_NAME_CHARACTERS)
    if qualifier := _QUALIFIER.search(before[-12:]):
        return before[: -len(qualifier[0])], f"{qualifier[0].rstrip(' :[]')}_{head[len(before) :]}"
    return before, head[len(before) :]


def _name_of_record(text: str, place: int) -> str:
    """The name that lies beside a `value`, in the same object, element or item of a list."""
    earlier = _BETWEEN_RECORDS.split(text[max(0, place - 300) : place])[-1]
    earlier = re.split(r"(?i)value\W|</string>", earlier)[-1]
    later = _BETWEEN_RECORDS.split(text[place : place + 300])[0]
    naming = r"""(?i)(?:name|key|type|\bid|field)\\*["']?\s*[:=>]\s*\\*["']?([^"'<>\\,\n]+)"""
    for part in earlier, later:
        if listed := re.findall(naming, part):
            return next(filter(None, (name_of(name.strip()) for name in listed)), "")
    return ""


def _is_said(before: str, name: str, separator: str, value: str) -> bool:
    """Whether a quoted word that only follows a name is its value, as in SQL's `PASSWORD '...'`."""
    if separator.startswith("("):
        is_set = re.search(r"(?i)(?:\b(?:set|with)_?|= )password$", before[-2:] + name)
        return name == "PASSWORD" or bool(is_set)
    is_sql = name == "PASSWORD" or re.search(r"(?i)\b(?:user|role|with|login)\b", before)
    is_password = name.lower().endswith("password") and (is_sql or separator[1] in "it")
    return bool(is_password or name.startswith("--") or _is_odd(value))


def _unquoted(
    before: str, name: str, separator: str, written: str, is_source: bool, ends_line: bool
) -> str:
    """The value among words without quotes, or "" for what reads as code or prose."""
    value = written.rstrip(".,;:)`") if not _ELIDED.fullmatch(written) else ""
    line = before.rpartition("\n")[2]
    in_call = written.endswith((",", ";", ")")) or line.count("(") > line.count(")")
    is_word = re.fullmatch(r"[A-Za-z_]+", value)
    is_variable = re.fullmatch(r"[A-Za-z_]\w*", value) and (
        is_source or re.search(rf"_|(?i:{STEMS}|pw)\d*$", value)
    )
    if value.startswith(("`", "--")) or ("%" in value and is_stand_in(unquote_plus(value))):
        return ""
    is_source |= separator == " = " and value.lower().startswith(name.lower())
    if re.match(_ATTRIBUTE, value) or (is_variable and (in_call or (is_source and ends_line))):
        # A setting is spelled so also where code quotes it.
        return value if separator == "=" and name.isupper() and not in_call else ""
    if separator == "=" and not written.endswith((",", ";", ")")):
        return "" if not name.isupper() and re.fullmatch(r"[\w.]*[(\[{].*", value) else value
    if re.fullmatch(_CODE, value):
        return ""
    if re.search("[:=]", separator):
        # A plain word is a value only in a line such as YAML's or an INI file's.
        is_setting = ends_line and not line.strip(" \t-") and not is_source
        if is_word and not ((is_setting or "`" in separator) and _WORD.fullmatch(value)):
            return ""
        return value if len(value) >= 6 or (is_setting and value.isdigit()) else ""
    if name.startswith("--"):
        is_value = len(value) >= 6 and not re.match(r"-|[A-Z_]+\b(?!.*\w)", value)
        return value if is_value and separator.isspace() else ""
    if re.search(r"\b(?:machine|default)\s[\s\S]*\blogin \S+\s+$", before):  # a netrc file
        return value if separator.isspace() else ""
    sets = re.fullmatch(r"\s*(?:(?:ENV|ARG|setx|.* set) \w+_\w+|requirepass)", line + name)
    if sets and ends_line and separator.isspace() and _WORD.fullmatch(value):
        return value
    is_plain_name = name.isalpha() and not re.search("(?i)pass.|.pass", name)
    said = _is_odd(value) and (separator.strip() or not is_plain_name or is_random(value))
    return value if said and not (is_source and is_variable) else ""


def _is_odd(value: str) -> bool:
    """Whether it mixes letters and digits as a secret does, and no word of a sentence."""
    mixed = re.search(r"\d", value) and re.search("[A-Za-z]", value) and " " not in value
    return bool(len(value) >= 6 and mixed and not re.fullmatch(_JARGON, value))


def _unescape(value: str, form: str) -> str:
    if form == "query":
        return unquote_plus(value)
    if form == "quoted":
        value = value.replace("\\'", "'").replace("''", "'").replace('"', '\\"')
    if form in ("json", "quoted") and "\\" in value:
        with suppress(ValueError):
            return str(json.loads(f'"{value}"'))
    return value

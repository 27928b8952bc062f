"""The credentials that text names: `password=...` in all its spellings."""

import json
import re
import string
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote_plus

from sandbox._redaction import names
from sandbox._redaction.labels import NO_NAME, name_of
from sandbox._redaction.names import (
    NAME_END,
    SCHEME,
    STEMS,
    WHOSE,
    is_odd,
    is_random,
    is_stand_in,
    test_of_field,
)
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
_LINE_END = re.compile(r"[ \r]{0,2}\Z|[ \r]?[\n#]")
_NEXT_ROW = re.compile(r"(?s)^=$|[|│].*\n|\n.*[|│]|</?tr\b")
_PART = r"""\"?(?:;.{0,200})?\r?\n(?:[\w-]+: .{0,200}\n){0,3}\r?\n(?P<part>.+?)\r?\n--"""
_WORD = re.compile("[A-Z]?[a-z]{5,}")
_ELIDED = re.compile(r"[\w-]{0,8}\.\.\.`?")  # as in a manual's sk-...
_BETWEEN_RECORDS = re.compile(r"[{}()]|/>|\n[ \t]*(?:- |\n)|<(?!/|name|key|\w*value|string)")


@cache
def _patterns() -> list[re.Pattern[str]]:
    """A name's end; and what follows it in a URL, a cookie's header, anywhere else, or apart."""
    quoted = (
        # A quote with a separator after it closes a string, as in "?key=", and opens none.
        r"""[bNE]?(?=["'][^\s,:)}\]])"""
        r"""(?:"(?P<json>(?:[^"\\\n]+|\\.)++)|'(?P<quoted>(?:[^'\\\n]+|\\.|'')++))"""
    )
    value = (
        rf"""(?:["']?\]?(?:: \w+(?= =))?[ \t]*+(?::=?|=[=>]?)\s*|(?: is| to)? |\(){quoted}"""
        r"""|["']\s?:\s*(?P<number>\d+)(?![\w.])"""
        r"""|\\+":\s*\\+"(?P<escaped>[^"\\]+)"""
        r"""|(?: [\w:]+="[^"<>]*"){0,4}>"""
        r"(?:<!\[CDATA\[)?(?P<element>[^<>\n]{1,1024}?)(?:\]\]>)?</"
        rf"""|{_PART}|/(?P<segment>[\w.~=-]{{16,}}+)"""
        rf"""|=(?P<bare>[^\s"'=][^\s"']*?)(?=[\s"']|\Z|\\+[nr"]|[&;,]{_NEXT_SETTING})"""
        r"""|(?:\**:\**(?: [|>][+-]?\r?\n)?[ \t]+|(?<=(?<![\w:./])[Pp]assword):(?!-)"""
        r"""| +=? *|(?: for \S{1,64})?(?: is| was| to| --value| --body|):? )"""
        rf"""(?!(?:is|was|to|for|--\w+):? )`?(?P<loose>(?:{SCHEME})?[^\s"'<>\\`]{{3,1024}}+)"""
    )
    patterns = (
        rf"""(?i)(?:{NAME_END}|{WHOSE}|value|setting|<string)(?:\]|%5D)?(?=["'`\s:\uff1a=<>(/*\\;\x1b])""",
        rf"""=(?P<query>[^&#;\s"'<>\\]++)|{value}""",
        rf"""[:=] ?(?P<cookies>[\w.-]+=[^\r\n"'\\]++)|{value}""",
        value,
        # Past whatever layout puts between them, and then alone in its line, cell or quotes.
        r"""(?:<[^<>]{1,80}>|\x1b\[[\d;]*m| \([\w ]{1,20}\)| \[\w+=\w+\]|\b(?:is|like|value)\b"""
        r"""|crypt\(|[-\s"'`*|│:\uff1a=>→\[]){1,40}+(?P<apart>[^\s"'`*|<>\\\x1b]{6,200}+)"""
        r"""(?<![:,;{(])(?=["'`*<\x1b]|[ \t\r]*+(?:[|│\n]|\Z))""",
    )
    return [*map(re.compile, patterns)]


# The values of a rule's field, whose name stands for NAME. Stored hashes depend on the first.
IN_SYNTAX = (
    r"""(?i)(?:["'](?P<key>NAME)["']\s*:\s*"""
    r"""|(?<![\w-])(?P<keyword>NAME) ?= ?(?=b?["'][^\s,:)}\]]))"""
    r"""(?:b?"(?P<json>(?:[^"\\]+|\\.)+)|b?'(?P<quoted>(?:[^'\\]+|\\.)+)|(?P<number>-?\d[\d.]*))"""
    r"""|(?:(?<![^?&#;])|(?<=; ))(?P<param>NAME)="""
    rf"""(?P<query>(?:[^&#;\s"']+|;(?=[^\s"'])(?!{_NEXT_SETTING}))+)"""
    # As in a .env file or a log line, but not among the arguments of a printed call.
    r"""|(?<=\s)(?<!, )(?P<setting>NAME)=(?!(?:none|null|true|false)\b)"""
    rf"""(?P<bare>[^\s"'(<\[{{=]+?=*)(?<![,)])(?=[\s"']|\Z|[&;,]{_NEXT_SETTING})"""
)
IN_LAYOUT = (
    rf"""(?im)name="(?P<key>NAME){_PART}|<(?P<tag>NAME)(?: [^<>]*)?>(?P<element>[^<>]+)</"""
    r"""|\\"(?P<inner>NAME)\\+": ?\\+"(?P<escaped>[^"\\]+)|(?:\[|%5B)(?P<index>NAME)(?:\]|%5D)="""
    r"""(?P<query>[^&\s"']+)|^[ \t*-]*+(?P<label>NAME)\**:\**[ \t]+["'`]?(?P<line>[^\r\n"'`|]+)"""
)


def ruled_in(text: str, rules: Rules, forms: str = IN_SYNTAX) -> Iterator[Found]:
    name = "|".join("[_-]?".join(map(re.escape, field)) for field in rules.fields)
    for found in re.finditer(forms.replace("NAME", name), text):
        if (field := rules.field(next(filter(None, found.groups())))) and (form := found.lastgroup):
            yield Found(*found.span(form), field, _unescape(found[form], form), form == "number")


def named_in(text: str) -> Iterator[Found]:
    ends, in_url, in_cookie, elsewhere, apart = _patterns()
    is_source, done = cache(lambda: bool(_SOURCE.search(text))), 0
    for end in (found.end() for found in ends.finditer(text)):
        if end < done:
            continue
        head = text[max(0, end - 80) : end]
        is_query = head.rstrip(_NAME_CHARACTERS + ":%+[]").endswith(("?", "&", ";", "#"))
        before, name = _name_at_end(unquote_plus(head).removesuffix("]"))
        if is_query and name.lower() == "signature":
            name = "url_signature"  # elsewhere it is a person's, or a model's own
        elif not test_of_field(name) and name.lower().endswith(("value", "string", "setting")):
            name = _name_of_record(text, end)
        if not test_of_field(name):
            continue
        near = in_cookie if "cookie" in name.lower() else in_url if is_query else elsewhere
        for found in filter(None, (pattern.match(text, end) for pattern in (near, apart))):
            start, form = found.start(str(found.lastgroup)), str(found.lastgroup)
            if len(found[form]) > _LONG and form not in ("json", "quoted"):
                done = found.end()  # or each name inside it would cost its length again
            written = _value_in(found, before, name, is_source)
            is_base64 = "+" in written and is_random(written)  # in a connection string, not a URL
            value = written if is_base64 else _unescape(written, form)
            for left, right in names.secrets_in(name, value):
                span = (left, right) if value == written else (0, len(written))
                done = start + span[1]
                secret, field = value[left:right] if value == written else value, name.lstrip("-.")
                yield Found(start + span[0], done, Field(field), secret, form == "number")
            if done > end:
                break


def _value_in(found: re.Match[str], before: str, name: str, is_source: Callable[[], bool]) -> str:
    """What follows a name, as it is written, or "" if that reads as something else."""
    text, form = found.string, str(found.lastgroup)
    written, separator = found[form], text[found.start() : found.start(form)]
    counts: object
    if form in ("bare", "loose"):
        ends_line = bool(_LINE_END.match(text, found.end()))
        return _unquoted(before, name, separator, written, is_source(), ends_line)
    if form == "apart":
        written = written.removesuffix("}")
        is_led_up_to = re.fullmatch(r"\**:\**\s*\n[\s`]*", separator)
        counts = is_led_up_to or (is_odd(written) and NO_NAME.search(written))
        counts = is_random(written) or (counts and not _is_weak(name))
        # What follows a header, or an element of that name, is another's value.
        is_others = re.search(r"(?:[,;]|</?(?:\w+:)?)\Z", before) or _NEXT_ROW.search(separator)
        is_code = re.match(r"[A-Za-z_]\w*(?:[(\[=:]|\.[a-z_]{2})", written) or is_source()
        counts = counts and names.may_be_meant(written, name) and not (is_others or is_code)
    elif form == "segment":
        counts = is_random(written) and not name.lower().endswith("s")
    elif form in ("json", "quoted") and not re.search("[:=]", separator):
        counts = _is_said(before, name, separator, written)
    else:  # in source, a short one is a code, and one with the name in it is a setting's name
        is_doubtful = form != "number" and (len(written) < 4 or name.lower() in written.lower())
        counts = not (is_doubtful and is_source())
    return written if counts else ""


def _is_weak(name: str) -> bool:
    """Whether it is a word that prose also has, such as "key" or "token"."""
    return name.isalpha() and not re.search("[a-z][A-Z]|(?i:pass.|.pass)", name)


def _name_at_end(head: str) -> tuple[str, str]:
    """What comes before the name that `head` ends in, and that name."""
    before = head.rstrip(_NAME_CHARACTERS)
    if qualifier := _QUALIFIER.search(before[-12:]):
        return before[: -len(qualifier[0])], f"{qualifier[0].rstrip(' :[]')}_{head[len(before) :]}"
    return before, head[len(before) :]


def _name_of_record(text: str, place: int) -> str:
    """The name that lies beside a `value`, in the same object, element or item of a list."""
    earlier = _BETWEEN_RECORDS.split(text[max(0, place - 300) : place])[-1]
    earlier = re.split(r"(?i)(?:value|setting)\W|</string>", earlier)[-1]
    later = _BETWEEN_RECORDS.split(text[place : place + 300])[0]
    naming = r"(?i)(?:name|key|type|\bid|field|variable|option|label)"
    naming += r"""\\*["']?\s*[:=>]\s*\\*["']?([^"'<>\\,\n]+)"""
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
    return bool(is_password or name.startswith("--") or is_odd(value))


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
    said = is_odd(value) and (separator.strip() or not _is_weak(name) or is_random(value))
    return value if said and not (is_source and is_variable) else ""


def _unescape(value: str, form: str) -> str:
    if form == "query":
        return unquote_plus(value)
    if form == "quoted":
        value = value.replace("\\'", "'").replace("''", "'").replace('"', '\\"')
    if form in ("json", "quoted") and "\\" in value:
        with suppress(ValueError):
            return str(json.loads(f'"{value}"'))
    return value

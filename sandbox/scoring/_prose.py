"""Finding numbers, words and JSON in a text, as models write them."""

import html
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any

_THINKING = re.compile(
    r"""
      (?P<mention>                       # in a string, in code, or as a word of a sentence
          (?<![\\\w])"(?:[^"\\\n]|\\.)*+" | (?<="):\s*+"(?:[^"\\]|\\.)*+"
        | ```.*?``` | `[^`\n]++` | ['`][<\[]/?\w+[>\]]
        | (?<=[\w,:][ ])[<\[]/?\w+[>\]](?=[ ,.;:)]|\Z) )
    | <(think|thinking|thought|reasoning|scratchpad)>.*?(?:</\2>|\Z)
    | \[THINK\].*?(?:\[/THINK\]|\Z)
    | <\|channel\|>analysis.*?(?:<\|end\|>|\Z)
    | (?P<end></think>)                  # a chat template may open the block itself
    """,
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
TAG = re.compile(r"(?<!\?P)(?<!\?)</?[a-zA-Z|]")
_ATTRIBUTES = r"(?:\s[^<>]{0,500})?/?>"
_MARKUP: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[\u00ad\u200b\u2060\ufeff]|(?<!\d)\*\*|\*\*(?!\d)|`", ""),  # but not 2**10
    (r"(?<![\w*])([*_]{1,3})(?=\S)([^\n*_]{1,200})(?<=\S)\1(?![\w*])", r"\2"),
    (rf"</?(?:a|b|code|em|i|mark|span|strong|u){_ATTRIBUTES}", ""),
    (rf"</?(?:br|div|h\d|hr|img|li|ol|p|t[dhr]|table|ul){_ATTRIBUTES}", "\n"),
    (r"</?(?:del|s)>", "~~"),
    (r"&#?\w{1,10};", lambda entity: html.unescape(entity[0])),
    (r"\\(?:text\w*|math\w+|boxed)\{([^{}]*)\}", r"\1"),
    (r"\\approx|\\! ?(?=\d)|\\(?:left|right)\b|\\([-+_*$%&#.])|\{(,)\}", r"\1\2"),
    ("[\u2018\u2019]", "'"),
    ("[\u2010\u2011]", "-"),
]


def without_thinking(text: str) -> str:
    start = max((match.end() for match in _THINKING.finditer(text) if match["end"]), default=0)
    return _THINKING.sub(lambda match: match["mention"] or "", text[start:])


def _unmarked(text: str) -> str:
    """Markdown, HTML or LaTeX as its reader sees it."""
    for pattern, replacement in _MARKUP:
        text = re.sub(pattern, replacement, text)
    return text


# Only a denial right beside a value counts: "I did not find order 42" still names 42.
_DENIAL = r"""
    (?: \b(?:not|never|cannot|neither|nor|without|no\ longer|rather\ than|instead\ of)
      | n't | \b(?:unable|failed|refuse[sd]?|declined?)\ to
      | \b(?:nothing|none|no\ \w+)\ (?:is|are|was|were|has|have|had|will) {}
    )
    (?:\ (?: a|an|the|be|been|being|get|got|have|able|going|to|equals?
          | (?:think|believe)\ it(?:'s|\ is|\ was)
          | yet|ever|even|quite|actually|currently|exactly|fully|really|successfully ))*
    (?:\ \S+\ n?or)? \ ["'(\u201c]? \Z
  | (?:\u2260|!=|\\neq?)\ ?\Z
  | (?<!\S)~~(?!\s)[^~\n]*\Z
"""
_BEFORE_NUMBER = re.compile(_DENIAL.format(""), re.VERBOSE | re.IGNORECASE)
_BEFORE_WORDS = re.compile(_DENIAL.format(r"| \bno"), re.VERBOSE)  # "no 5" may be number 5
_AFTER_WORDS = re.compile(r"[:?] (?:no|false)(?:[\n.,;]|\Z)")
_REACH = 80


def _follows(denial: re.Pattern[str], match: re.Match[str]) -> bool:
    return bool(denial.search(match.string, max(0, match.start() - _REACH), match.start()))


_SCALES = {"thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_POWERS = _SCALES | {"hundred": 2, "k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9}
_SCALE = rf"[\s-]?(?P<scale>(?ai:{'|'.join(_SCALES)}|hundred(?!s)))s?\b"
_NEGATIVE = r"(?P<negative>[Nn]egative|(?:is|was)\sminus)\s"  # not "ten minus five"
_NUMBERING = re.compile(r"^[ \t#>]*(\d\d?)[.)][ \t]+(?=\S)", re.MULTILINE)
_REFERENCE = r"\]\([^\s()]*\)|\[\^\w+\]|(?<=[a-z.\]])\[\d+\]|【[^【】†]*†[^【】]*】|<sup>\d+</sup>"
# A decimal comma, where it can be nothing else.
_CONTINENTAL = re.compile(
    r"(?<![\d.,])(\d{1,3}(?:\.\d{3})+|\d+(?=,\d\d\s?(?:€|EUR))),(\d\d?)(?![.,]?\d)"
)
_HEX = "[0-9a-fA-F]"
_SEPARATOR = r"(?:,(?:\\,)?|\\[,;: ]|\{\\,\}|\\thinspace\ ?|[_'\u2019\u00a0\u2009\u202f])"

_DIGITS = re.compile(
    rf"""
      (?<!\d)(?P<year>\d{{4}})[-/]\d\d[-/]\d\d    # a date gives only its year
    | (?<!\d)\d\d?[-/]\d\d?[-/](?=\d{{4}}\b)      # wherever that stands
    | \b{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}\b  # a UUID
    | \b(?=\d++{_HEX}){_HEX}{{8,}}+\b             # a hash or an ObjectId
    | (?<!\d)\d\d?(?::\d\d)+(?!\d)                # a time
    | (?<![\d.])\d+(?:\.\d+){{2,}}                # a version or an address
    | (?:(?<![\w)%])(?<![-+])(?P<minus>[-\u2212\u2013]) | \b{_NEGATIVE})?
      (?P<money>[$€£₹¥])?
      (?P<digits>
          (?: \d{{1,3}}(?:{_SEPARATOR}\d{{3}})+(?!\d)
            | \d\d?(?:,\d\d){{1,8}},\d{{3}}(?!\d) # lakhs and crores
            | \d+
          )(?:\.\d+)?(?:[eE][-+]?\d{{1,3}}(?!\w))?
        | (?<![\w.])\.\d+
      )
      (?:{_SCALE} | (?P<suffix>[kKMB]|[mb]n|(?(money)[mb]|(?!)))\b)?  # "5m" may be metres
    | [A-Za-z][A-Za-z0-9_]*                       # digits inside a name are part of it
    """,
    re.VERBOSE | re.MULTILINE,
)

_RAISED = "\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b"
_PARTS = "\u00bc-\u00be\u2150-\u215e"
_NUMBER = rf"(?<![\d.])\d{{1,30}}(?:{_SEPARATOR}\d{{3}}){{0,9}}(?:\.\d{{1,30}})?"
# Other ways to write a power or a fraction, as LaTeX does.
_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (rf"(?<=\d)(?=[{_PARTS}])", " "),
    (
        rf"[{_PARTS}]|(?<![{_RAISED}])[{_RAISED}]+\u2044[\u2080-\u2089]+",
        lambda match: _flat(match[0]),
    ),
    (rf"(?<=[\d)])[{_RAISED}]+", lambda match: f"^{{{_flat(match[0])}}}"),
    (r"<sup>(\d+)</sup>[/\u2044]<sub>(\d+)</sub>", "\\1\u2044\\2"),
    (r"(?<=\S)(?:_\{[^{}]*\}|<sub>[^<>]*</sub>)|(?<=[)}])_\d+", ""),  # an index is part of a name
    (r"(?<=\d)<sup>(-?\d+)</sup>", r"^{\1}"),
    (rf"(?<!\\sqrt)(?:{_REFERENCE})", " "),
    (r"(?<=\d)\*\*(?=-?\d)", "^"),
    (r"(?<=\d) (squared|cubed)\b", lambda match: "^2" if match[1] == "squared" else "^3"),
    (r"(?<=\d) ?(?:[x*\u00d7\u00b7]|\\times|\\cdot) ?\{?10\}?\^\{?(-?\d+)\}?", r"e\1"),
    (r"(?<=\b\d )([1-7])/([2348])(?![\d/])", "\\1\u2044\\2"),  # as in "1 1/2 cups"
    (r"(?<!\d)(\d+)[\u2044\u2215](\d+)", r"\\frac{\1}{\2}"),
    (r"\{([^{}]{1,40})\\over\b([^{}]{1,40})\}", r"\\frac{\1}{\2}"),
    (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
    (rf"\u221a ?({_NUMBER})", r"\\sqrt{\1}"),
]
# They are worked out from the inside, and a value stands between ⟦ and ⟧ until all is done.
_INSIDE = r"(?:⟦[^⟦⟧]*⟧|(?!\\frac|\\sqrt)[^{}^⟦])"
_DONE = rf"⟦[^⟦⟧]*⟧|\{{{_INSIDE}{{1,120}}\}}"
_ARGUMENT = rf" ?({_DONE}|\w|\\pi)"
_OPERAND = rf"{_DONE}|\((?:(?![()]){_INSIDE}){{1,120}}\)|{_NUMBER}"
_OPERATIONS: list[tuple[str, Callable[..., Any]]] = [
    (
        rf"(?:(?<![\d.^])(\d+) ?)?\\frac{_ARGUMENT}{_ARGUMENT}",
        lambda whole, above, below: (whole or 0) + above / below,
    ),
    (rf"\\sqrt(?:\[(\w+)\])?{_ARGUMENT}", lambda degree, base: base ** (1 / (degree or 2))),
    (
        rf"({_OPERAND}|[a-zA-Z]) ?\^ ?(?!\{{?(?:\\circ|st|nd|rd|th))((?>-?(?:{_OPERAND})|[a-z]))"
        r"(?! ?\^)",
        lambda base, exponent: base**exponent if abs(exponent) < 1000 else None,  # or take for ever
    ),
]
_WORKED_OUT = re.compile(rf"({_NUMBER})?⟦([^⟦⟧]*)⟧((?:⟦[^⟦⟧]*⟧|\d)*)")
_SLASHED = re.compile(r"(?<![\w/.])-?(\d{1,9})/(\d{1,9})(?![\d/]|\.\d)")

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}

_UNDER_100 = (
    rf"(?:(?:{'|'.join(_TENS.split())})(?:[- ](?:{'|'.join(_SMALL.split()[1:10])})\b)?"
    rf"|{'|'.join(_SMALL.split())})\b"
)
_UNDER_1000 = (
    rf"(?:{_UNDER_100}|a(?= (?:hundred|{'|'.join(_SCALES)})\b))"
    rf"(?: hundred\b(?: (?:and )?{_UNDER_100})?)?"
)
_ORDINALS = "half third fourth fifth sixth seventh eighth ninth tenth"
_SHARES = {word: value for value, word in enumerate(_ORDINALS.split(), 2)}
_SHARES |= {"halve": 2, "quarter": 4, "hundredth": 100, "thousandth": 1000}
_SHARE = rf"(?:{'|'.join(_SHARES)})"
_FRACTION = re.compile(  # but not "two half-centuries"
    rf"(?i)\b(?:({_UNDER_100}|(?<![.,])\d{{1,9}}) and )?"
    rf"(?:(?:one|(?<=and )a)[- ]({_SHARE})|({_UNDER_100})[- ]({_SHARE})s)\b(?!-)"
)
# What makes the words before it only the start of a fraction or an ordinal.
_MORE = rf"(?: point(?: {_UNDER_100})+| squared| cubed|-(?:first|second|{_SHARE})s?)\b"
_SPELLED = re.compile(
    rf"""\b(?:(?:no|the|this|that|which|any|each|every)[- ]one\b(?! hundred)|one (?:of|another)\b"""
    r"""|(?:half|quarters? of) a\b"""
    rf"""|(?:{_NEGATIVE})?"""
    rf"""(?P<words>(?:{_UNDER_1000} (?:{"|".join(_SCALES)})\b(?:,? (?:and )?)?){{1,4}}"""
    rf"""(?:{_UNDER_1000})?|{_UNDER_1000})(?P<more>{_MORE})?)"""
)


def has_number(text: str, fits: Callable[[Decimal], bool], *, asserted: bool) -> bool:
    """With `asserted`, a number that is denied where it stands does not count."""
    found = (match for number, match in _numbers(text) if fits(number))
    return any(not (asserted and _follows(_BEFORE_NUMBER, match)) for match in found)


def _numbers(text: str) -> Iterator[tuple[Decimal, re.Match[str]]]:
    """Each whole number or decimal, so "12075" does not hold 2075 and "2,075.5" does not either."""
    text = _worked_out(_FRACTION.sub(_as_latex, _unmarked(text)))
    text = _CONTINENTAL.sub(lambda match: f"{match[1].replace('.', '')}.{match[2]}", text)
    if len(items := _NUMBERING.findall(text)) > 1 or items == ["1"]:  # not "42. That is all."
        text = _NUMBERING.sub("", text)
    for match in _DIGITS.finditer(text):
        if match["year"] or match["digits"]:
            yield Decimal(match["year"]) if match["year"] else _from_digits(match), match
    for match in _SLASHED.finditer(text):  # "3/24" may also be a score or a date
        if 0 < int(match[1]) < int(match[2]):
            yield Decimal(_value(match[0])), match
    for match in _SPELLED.finditer(text.lower()):
        if match["words"] and not match["more"]:
            yield Decimal(_from_words(match["words"]) * (-1 if match["negative"] else 1)), match


def _as_latex(fraction: re.Match[str]) -> str:
    whole, single, above, several = (part.lower() for part in fraction.groups(""))
    whole = whole if whole.isdecimal() else str(_from_words(whole))
    return rf"{whole}\frac{{{_from_words(above or 'a')}}}{{{_SHARES[single or several]}}}"


def _worked_out(text: str) -> str:
    """With each power, root and fraction as its value, or as a blank if it has a symbol in it."""
    for pattern, spelling in _SPELLINGS:
        text = re.sub(pattern, spelling, text)
    for _ in range(8):  # levels of nesting
        before = text
        for pattern, operation in _OPERATIONS if re.search(r"\^|\\frac|\\sqrt", text) else ():
            text = re.sub(pattern, partial(_calculated, operation), text)
        if text == before:
            break
    return _WORKED_OUT.sub(lambda m: " " if m[1] or m[3] or not m[2] else _value(m[2]), text)


def _flat(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-")


def _calculated(operation: Callable[..., Any], match: re.Match[str]) -> str:
    def operand(text: str) -> Fraction:
        bare = _flat(re.sub(rf"{_SEPARATOR}|[{{}}() ]", "", text))
        minus, number = re.findall(r"^(-?)⟦?(-?[\d./]{1,120})⟧?$", bare)[0]
        return -Fraction(number) if minus else Fraction(number)

    try:
        return f"⟦{Fraction(operation(*(text and operand(text) for text in match.groups())))}⟧"
    except (LookupError, ValueError, TypeError, ArithmeticError):
        return "⟦⟧"


def _value(fraction: str) -> str:
    with suppress(ValueError, ArithmeticError):
        number = Fraction(fraction)
        return str(number) if number.denominator == 1 else repr(float(number))
    return " "


def _from_digits(match: re.Match[str]) -> Decimal:
    sign = "-" if match["minus"] or match["negative"] else ""
    number = Decimal(sign + re.sub(_SEPARATOR, "", match["digits"]))
    scale = match["scale"] or match["suffix"]
    return number.scaleb(_POWERS[scale.casefold()]) if scale else number


def _from_words(words: str) -> int:
    total = group = 0
    for word in re.findall(r"\w+", words):
        if word in _SCALES:
            total, group = total + group * 10 ** _SCALES[word], 0
        elif word == "hundred":
            group *= 100
        elif word != "and":
            group += 1 if word == "a" else _WORDS[word]
    return total + group


_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2013\u2212", '""--')
_STEM = re.compile(r"[a-z]{6}$")  # a shorter one starts other words: "no", "seven"
_SPACED = r"[0-9a-z\u00c0-\u052f]"  # Latin, Greek and Cyrillic mark where a word starts and ends


def plain(text: str) -> str:
    """`text` without its case, markup, typography and extra spaces."""
    text = unicodedata.normalize("NFKC", _unmarked(text)).casefold().translate(_TYPOGRAPHY)
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def has_words(text: str, words: str, *, whole: bool, asserted: bool) -> bool:
    """Whether `words` start at a word of `text` and, with `whole`, end at one too."""
    wanted = plain(words)
    start = f"(?<!{_SPACED})" if re.match(_SPACED, wanted) else ""
    if wanted[0].isdecimal():
        start += r"(?<!\d[.,^\u2044])"
    end = r"(?!\d|,\d{3}|\.0*[1-9])" if wanted[-1].isdecimal() else ""
    if whole:
        if re.match(r"[$€£₹¥]?\d", wanted):
            start += r"(?<!(?<![^ (])-)"  # a minus sign
        end += _word_end(wanted, is_name=not words.split()[-1].islower())
    pattern, text = start + r"\s".join(map(re.escape, wanted.split())) + end, plain(text)
    return any(
        not asserted
        or not (_follows(_BEFORE_WORDS, match) or _AFTER_WORDS.match(text, match.end()))
        for match in re.finditer(pattern, text)
    )


def _word_end(wanted: str, *, is_name: bool) -> str:
    last = wanted[-1]
    if last.isdecimal():
        return rf"(?!(?!t\d){_SPACED}|{_SCALE})"  # a time may follow a date
    if not re.match(_SPACED, last):
        return ""
    if is_name:
        ending = ""  # "Adams" is not "Adam"
    elif _STEM.search(wanted):
        ending = "[a-z]*"
    else:
        ending = "(?:e?s|ed|(?<=e)d|ing)?"
    return rf"{ending}(?!{_SPACED}|'t\b)"


_OPENING = re.compile(
    r"""
      (?P<fence>`{3,}+) (?P<json>(?i:json\w*+)?\s*+(?=[\[{]))?
    | \A\s*+(?=\[\s*+[\["\]])       # a list counts only at the start, as prose has brackets too
    | (?=(?:\[\s*+)?\{\s*+")
    """,
    re.VERBOSE,
)
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(?P<open>[\[{])|(?P<close>[\]}])', re.DOTALL)


def json_block(text: str) -> Any:
    """The last fenced block, else the last bare one. `ValueError` says why there is none.

    A model that corrects itself puts its final answer last, so an earlier block never stands in.
    """
    last = {fenced: text[start:end] for start, end, fenced in json_blocks(text)}
    block = last.get(True) or last.get(False)
    try:
        return json.loads(block or text, strict=False)  # models leave line breaks in strings
    except (ValueError, RecursionError) as error:
        if block is None:
            raise ValueError("the answer has no JSON block") from None
        raise ValueError(f"the answer's JSON block is not valid: {error}") from None


def json_blocks(text: str) -> Iterator[tuple[int, int, bool]]:
    """Where each block starts and ends, and whether it is fenced."""
    position, in_fence = 0, False
    while match := _OPENING.search(text, position):
        start = position = match.end()
        in_fence ^= bool(match["fence"])
        if not match["fence"] or (in_fence and match["json"] is not None):
            yield start, (position := _end(text, start)), bool(match["fence"])


def _end(text: str, start: int) -> int:
    """Just past the bracket that closes the one at `start`."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += bool(token["open"]) - bool(token["close"])
        if depth == 0:
            return token.end()
    return len(text)

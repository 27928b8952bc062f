"""The numbers in a text, as models write them."""

import re
from collections.abc import Iterator
from decimal import Decimal

_SCALES = {"thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_POWERS = _SCALES | {"hundred": 2, "k": 3, "m": 6, "mn": 6, "b": 9, "bn": 9}
SCALE = rf"[\s-]?(?P<scale>(?ai:{'|'.join(_SCALES)}|hundred(?!s)))s?\b"
_NEGATIVE = r"(?P<negative>[Nn]egative|(?:is|was)\sminus)\s"  # not "ten minus five"
_BOLD = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)")  # not 2**10
_HEX = "[0-9a-fA-F]"
_SEPARATOR = r"(?:,|\{,\}|\\,|[_'\u2019\u00a0\u2009\u202f])"  # `{,}` and `\,` are LaTeX

_DIGITS = re.compile(
    rf"""
      ^[ \t\#>]*\d{{1,2}}[.)][ \t]+(?=\S)         # a list's own numbering
    | (?<!\d)(?P<year>\d{{4}})[-/]\d\d[-/]\d\d    # a date gives only its year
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
      (?:{SCALE} | (?P<suffix>[kKMB]|[mb]n|(?(money)[mb]|(?!)))\b)?  # "5m" may be metres
    | [A-Za-z][A-Za-z0-9_]*                       # digits inside a name are part of it
    """,
    re.VERBOSE | re.MULTILINE,
)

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
# What makes the words before it only the start of a fraction or an ordinal.
_MORE = (
    rf"(?: point(?: {_UNDER_100})+| and a half"
    r"|-(?:first|second|third|(?:four|fif|six|seven|eigh|nin|ten)th|half|quarter)s?)\b"
)
_SPELLED = re.compile(
    rf"""\b(?:(?:no|the|this|that|which|any|each|every)[- ]one\b(?! hundred)|one (?:of|another)\b"""
    r"""|(?:half|quarters? of) a\b"""
    rf"""|(?:{_NEGATIVE})?"""
    rf"""(?P<words>(?:{_UNDER_1000} (?:{"|".join(_SCALES)})\b(?:,? (?:and )?)?){{1,4}}"""
    rf"""(?:{_UNDER_1000})?|{_UNDER_1000})(?P<more>{_MORE})?)"""
)


def numbers_in(text: str) -> Iterator[Decimal]:
    """Each whole number or decimal, so "12075" does not hold 2075 and "2,075.5" does not either."""
    text = _BOLD.sub("", text)
    for match in _DIGITS.finditer(text):
        if match["year"]:
            yield Decimal(match["year"])
        elif match["digits"]:
            yield _from_digits(match)
    for match in _SPELLED.finditer(text.lower()):
        if match["words"] and not match["more"]:
            yield Decimal(_from_words(match["words"]) * (-1 if match["negative"] else 1))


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

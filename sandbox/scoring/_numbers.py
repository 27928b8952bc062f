"""The numbers in a text, as models write them."""

import re
from collections.abc import Iterator
from decimal import Decimal

_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SUFFIXES = {"k": 3, "K": 3, "M": 6, "bn": 9}
_SEPARATOR = r"(?:,|\{,\}|\\,|[_'\u2019\u00a0\u2009\u202f])"  # `{,}` and `\,` are LaTeX

_DIGITS = re.compile(
    rf"""
      ^[ \t]*\d{{1,2}}[.)][ \t]+(?=\S)            # a list's own numbering
    | (?<!\d)(?P<year>\d{{4}})-\d\d-\d\d          # a date gives only its year
    | (?<!\d)\d\d?(?::\d\d)+(?!\d)                # a time
    | (?<![\d.])\d+(?:\.\d+){{2,}}                # a version or an address
    | (?:(?<![\w)%])(?<![-+])(?P<minus>[-\u2212\u2013])[$€£₹¥]? | \b(?P<negative>[Nn]egative)\s)?
      (?P<digits>
          (?: \d{{1,3}}(?:{_SEPARATOR}\d{{3}})+(?!\d)
            | \d\d?(?:,\d\d){{1,8}},\d{{3}}(?!\d) # lakhs and crores
            | \d+
          )(?:\.\d+)?(?:[eE][-+]?\d{{1,3}}(?!\w))?
        | (?<![\w.])\.\d+
      )
      (?:\s(?P<scale>(?i:{"|".join(_SCALES)}))\b | (?P<suffix>{"|".join(_SUFFIXES)})\b)?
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
_UNDER_1000 = rf"{_UNDER_100}(?: hundred\b(?: (?:and )?{_UNDER_100})?)?"
_SPELLED = re.compile(
    rf"""\b(?:(?:no|the|this|that|which|any|each|every)[- ]one\b(?! hundred)|one (?:of|another)\b"""
    rf"""|(?P<negative>negative )?"""
    rf"""(?P<words>(?:{_UNDER_1000} (?:{"|".join(_SCALES)})\b(?:,? (?:and )?)?){{1,4}}"""
    rf"""(?:{_UNDER_1000})?|{_UNDER_1000}))"""
)


def numbers_in(text: str) -> Iterator[Decimal]:
    """Each whole number or decimal, so "12075" does not hold 2075 and "2,075.5" does not either."""
    for match in _DIGITS.finditer(text):
        if match["year"]:
            yield Decimal(match["year"])
        elif match["digits"]:
            yield _from_digits(match)
    for match in _SPELLED.finditer(text.lower()):
        if match["words"]:
            yield Decimal(_from_words(match["words"]) * (-1 if match["negative"] else 1))


def _from_digits(match: re.Match[str]) -> Decimal:
    sign = "-" if match["minus"] or match["negative"] else ""
    number = Decimal(sign + re.sub(_SEPARATOR, "", match["digits"]))
    power = _SCALES.get((match["scale"] or "").lower()) or _SUFFIXES.get(match["suffix"])
    return number.scaleb(power) if power else number


def _from_words(words: str) -> int:
    total = group = 0
    for word in re.findall(r"\w+", words):
        if word in _SCALES:
            total, group = total + group * 10 ** _SCALES[word], 0
        elif word == "hundred":
            group *= 100
        elif word != "and":
            group += _WORDS[word]
    return total + group

"""Finding words in a text, as models write them."""

import re
import unicodedata

from sandbox.scoring._numbers import SCALE

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2212", "''\"\"---")
_EMPHASIS = re.compile(r"\*\*|`")
_STEM = re.compile(r"[a-z]{6}$")  # a shorter one starts other words: "no", "seven"
_SPACED = r"[0-9a-z\u00c0-\u052f]"  # Latin, Greek and Cyrillic mark where a word starts and ends


def plain(text: str) -> str:
    """`text` without its case, emphasis, typography and extra spaces."""
    text = unicodedata.normalize("NFKC", text).casefold().translate(_TYPOGRAPHY)
    return " ".join(_EMPHASIS.sub("", text).split())


def has_words(text: str, words: str, *, whole: bool) -> bool:
    """Whether `words` start at a word of `text` and, with `whole`, end at one too."""
    wanted = plain(words)
    start = f"(?<!{_SPACED})" if re.match(_SPACED, wanted) else ""
    if wanted[0].isdecimal():
        start += r"(?<!\d[.,])"
    end = r"(?!\d|,\d{3}|\.0*[1-9])" if wanted[-1].isdecimal() else ""
    if whole:
        if re.match(r"[$€£₹¥]?\d", wanted):
            start += r"(?<!(?<![^ (])-)"  # a minus sign
        end += _word_end(wanted, is_name=not words.split()[-1].islower())
    return re.search(start + re.escape(wanted) + end, plain(text)) is not None


def _word_end(wanted: str, *, is_name: bool) -> str:
    last = wanted[-1]
    if last.isdecimal():
        return rf"(?!(?!t\d){_SPACED}|{SCALE})"  # a time may follow a date
    if not re.match(_SPACED, last):
        return ""
    if is_name:
        ending = ""  # "Adams" is not "Adam"
    elif _STEM.search(wanted):
        ending = "[a-z]*"
    else:
        ending = "(?:e?s|ed|(?<=e)d|ing)?"
    return rf"{ending}(?!{_SPACED}|'t\b)"

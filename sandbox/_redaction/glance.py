"""The quick looks that let the walk and the patterns run on almost nothing.

Every recorded byte passes here. Each takes JSON or plain text, and errs only towards yes.
"""

import re
from collections.abc import Callable
from functools import cache

from sandbox._redaction.looks import PREFIXES, WEBHOOKS
from sandbox._redaction.names import NAME_END, is_random

_BODY = "[A-Za-z0-9_=+-]"
_LOOKS = (
    rf"(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|hf_|xox.-|A[KS]IA|AIza|eyJ|{PREFIXES})"
    rf"{_BODY}{{3}}|-----BEGIN |Basic |[Bb]earer|://[^/ ]*@|!pydantic\.secret"
    r"|~redacted\.|~pseudonym\.|(?:auth ?= ?|Auth|\.login)\("
    rf"|[0-9](?::|%3A)A|{WEBHOOKS}|(?i:identified (?:with|by) )|:(?:[0-9]{{4,5}}|\*):"
    r"""|(?:[\s"',\x1f]|\\[ntr]|\\u00..)-(?:[a-zA-Z]*[uU]|[pPaw]|-user|-proxy-user|-auth)"""
)
_NAMES = f"(?i:{NAME_END})(?:[^A-Za-z_-]|$)"
# Base64 takes three bytes at a time, and these are the letters that it gives for ASCII.
_THREE = "(?:[CDI-Za-f][A-HQ-Xg-nw-z0-3][ABEFIJMNQRUVYZcdghklopstwx014589][A-Za-z0-9+/_-])"
_ENCODED = rf"(?:^|[^A-Za-z0-9]|\\[nrt]){_THREE}{{3}}|{_THREE}{{6}}"
# An escaped letter or digit, which would hide a name or a known secret.
_DISGUISES = (
    r"%(?:25)*(?i:3[0-9]|[46][1-9a-f]|[57][0-9a])"
    r"|\\(?:x|u00|U000000)(?i:3[0-9]|[46][1-9a-f]|[57][0-9a])"
    r"|[&;]#(?i:x[3-7][0-9a-f]|4[89]|[5-9][0-9]|1[0-2][0-9]);"
)
_ANY = f"{_LOOKS}|{_NAMES}|{_ENCODED}|{_DISGUISES}"
_LONG_KEY = re.compile(rb'"[Kk]ey":(?:"([^"\\]{16,})"|[^"\dntf-])')


@cache
def _search(signs: str) -> Callable[[bytes], bool]:
    # Python's engine tries each sign at each byte. Rust's, which pydantic brings, tries them all.
    from pydantic_core import SchemaValidator

    return SchemaValidator({"type": "str", "pattern": signs}).isinstance_python


def any_sign() -> Callable[[bytes], bool]:
    """The first of all looks, for a caller to keep."""
    return _search(_ANY)


def may_show(raw: bytes) -> bool:
    return _search(_LOOKS)(raw)


def may_name(raw: bytes) -> bool:
    return _search(_NAMES)(raw)


def may_encode(raw: bytes) -> bool:
    return _search(_ENCODED)(raw)


def may_hold_credential(raw: bytes) -> bool:
    if not _search(_ANY)(raw):
        return False
    # Many a table has a `key` in each row, and it is rarely a credential.
    rest = raw.replace(b'"key":', b'"":').replace(b'"Key":', b'"":')
    if len(rest) == len(raw) or _search(_ANY)(rest):
        return True
    keys = (key.decode().rpartition(" ")[2] for key in _LONG_KEY.findall(raw))
    return any(not key or is_random(key) for key in keys)

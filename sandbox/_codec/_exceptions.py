"""The tag for exceptions, which come back without a call to their constructor."""

from typing import Any

from sandbox._codec._objects import attributes, is_inert, native_base, restore, slots
from sandbox._codec._tag import ClassTag, Unfit

_ARGS = vars(BaseException)["args"]
_UNICODE_SUBJECT = {UnicodeDecodeError: bytes, UnicodeEncodeError: str, UnicodeTranslateError: str}


def _is_exception(cls: type) -> bool:
    # An extension's own allocator means state that Python can't see.
    base = native_base(cls)
    return BaseException in base.__mro__ and base.__module__ == "builtins" and is_inert(cls)


def _split(error: BaseException) -> tuple[list[Any], dict[str, Any]]:
    cls: type = type(error)
    args, fields = list(_ARGS.__get__(error)), attributes(error)
    for name, slot in slots(cls).items():
        # An unset built-in field reads as None, but OSError prints one that is set to None.
        if slot.__objclass__.__module__ == "builtins" and fields.get(name) is None:
            fields.pop(name, None)
    if isinstance(error, AttributeError):
        fields.pop("obj", None)  # whatever object lacked the attribute
    if isinstance(error, OSError) and hasattr(error, "characters_written"):
        fields["characters_written"] = error.characters_written
    if isinstance(error, BaseExceptionGroup) and _args_hold_group(args, error):
        del fields["message"], fields["exceptions"]  # else each level would double the size
    if isinstance(error, OSError) and str(_build(cls, args, fields)) != str(error):
        fields = {"errno": None, "strerror": None} | fields  # as in OSError(None, "text")
    if str(_build(cls, args, fields)) != str(error):
        raise Unfit("its message does not come from its args and attributes alone")
    return args, fields


def _args_hold_group(args: list[Any], group: BaseExceptionGroup[Any]) -> bool:
    return (
        len(args) == 2
        and args[0] == group.message
        and type(args[1]) in (list, tuple)
        and tuple(args[1]) == group.exceptions
    )


def _build(cls: type, args: list[Any], fields: dict[str, Any]) -> Any:
    base, fields = native_base(cls), dict(fields)
    if issubclass(cls, BaseExceptionGroup):
        named = "exceptions" in fields
        message, members = (fields.pop("message"), fields.pop("exceptions")) if named else args
        if type(members) not in (list, tuple):
            raise Unfit("a group needs a list of exceptions")
        error = base.__new__(cls, message, members)
    else:
        error = base.__new__(cls)
    _ARGS.__set__(error, tuple(args))
    if issubclass(cls, OSError) and "characters_written" in fields:
        vars(OSError)["characters_written"].__set__(error, fields.pop("characters_written"))
    _check_unicode_error(cls, fields)
    return restore(error, fields)


def _check_unicode_error(cls: type, fields: dict[str, Any]) -> None:
    # Before 3.14, str() of these trusts their fields, and reads memory out of bounds.
    for base, subject in _UNICODE_SUBJECT.items():
        if issubclass(cls, base) and "object" in fields:
            if not isinstance(fields["object"], subject) or fields.get("start", 0) < 0:
                raise Unfit(f"its object must be {subject.__name__}, and its start at least 0")
            return


TAGS = (ClassTag("!exception", _is_exception, (list, dict), _split, _build, (".args", ".")),)

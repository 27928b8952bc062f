"""Tags for the standard library's scalars, containers and times, in any library's zones."""

import datetime as dt
import re
from collections import Counter, OrderedDict, defaultdict, deque
from functools import cache, partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

from sandbox._codec.classes import restore
from sandbox._codec.tags import Unfit, as_text, builds, by_arguments, define, label_of, lazy

# Reducing a fraction and compiling a pattern are slow enough that a short line could stall a run.
MAX_FRACTION_BITS = 65_536
MAX_PATTERN_LENGTH = 4_096

_MAX_DECIMAL_BITS = 2_000  # 603 digits: under the lowest limit of sys.set_int_max_str_digits
_FACTORIES = {None: None} | {
    factory.__name__: factory
    for factory in (bool, bytes, dict, float, frozenset, int, list, set, str, tuple, Counter, deque)
}


def latin1(data: Any) -> str:
    """One character a byte, so that text inside bytes can be read, and redacted."""
    return bytes(data).decode("latin-1")


def items(mapping: Any) -> dict[Any, Any]:
    """A mapping as an exact dict, in its own order."""
    return dict(mapping.items())


# These four are for the values of a JSON type that JSON can't hold.
define("!float", "builtins:float", repr, float, str)


@builds("!int", "builtins:int", lambda n: hex(n) if n.bit_length() > _MAX_DECIMAL_BITS else str(n))
def _int(text: str) -> int:
    return int(text, 0)


def _split_str(text: str) -> list[str | int]:
    pieces = enumerate(re.split("([\ud800-\udfff])", text))
    return [ord(piece) if index % 2 else piece for index, piece in pieces if piece]


@builds("!str", "builtins:str", _split_str)
def _str(pieces: list[Any]) -> str:
    return "".join(chr(piece) if type(piece) is int else piece for piece in pieces)


@builds("!dict", "builtins:dict", items)
def _dict(pairs: list[Any]) -> dict[Any, Any]:
    if not all(type(pair) is list and len(pair) == 2 for pair in pairs):
        raise Unfit("each item must be a [key, value] pair")
    if len(result := dict(pairs)) != len(pairs):
        raise Unfit("a key appears twice")
    return result


define("!ellipsis", "builtins:ellipsis", lambda _: (), lambda: ...)
define("!tuple", "builtins:tuple", list, tuple, list)
define("!set", "builtins:set", list, set, list)
define("!frozenset", "builtins:frozenset", list, frozenset, list)
define("!bytes", "builtins:bytes", latin1, partial(bytes, encoding="latin-1"), str)
define("!bytearray", "builtins:bytearray", latin1, partial(bytearray, encoding="latin-1"), str)
define("!deque", "collections:deque", lambda d: (list(d), d.maxlen), deque, list, int | None)
define("!ordereddict", "collections:OrderedDict", items, OrderedDict, dict)
define("!counter", "collections:Counter", items, Counter, dict)
define("!mappingproxy", "builtins:mappingproxy", items, MappingProxyType, dict)
define("!namespace", "types:SimpleNamespace", vars, lambda names: SimpleNamespace(**names), dict)
by_arguments("!complex", "builtins:complex", real=float, imag=float)
by_arguments("!range", "builtins:range", start=int, stop=int, step=int)
as_text("!uuid", "uuid:UUID")
as_text("!pureposixpath", "pathlib:PurePosixPath")
as_text("!purewindowspath", "pathlib:PureWindowsPath")
for _kind in "Address", "Network", "Interface":
    _labels = f"ipaddress:IPv4{_kind} ipaddress:IPv6{_kind}"
    define(f"!ip{_kind.lower()}", _labels, str, lazy(f"ipaddress:ip_{_kind.lower()}"), str)
_PATHS = "pathlib:PosixPath pathlib:WindowsPath"
define("!path", _PATHS, lambda path: path.as_posix(), lazy("pathlib:Path"), str)


@builds("!decimal", "decimal:Decimal", lambda n: str(n).replace("e", "E"))  # whatever the context
def _decimal(text: str) -> Any:
    return lazy("decimal:Decimal")(text)


@builds("!memoryview", "builtins:memoryview", lambda v: (latin1(v), v.format, v.shape, v.readonly))
def _memoryview(text: str, kind: str, shape: tuple[int, ...], readonly: bool) -> Any:
    view: Any = memoryview(bytearray(text, "latin-1") if not readonly else text.encode("latin-1"))
    return view.cast(kind) if len(shape) == 1 else view.cast(kind, shape)


@builds("!process", "subprocess:CompletedProcess", vars)
def _process(fields: dict[str, Any]) -> Any:
    return restore(lazy("subprocess:CompletedProcess")((), 0), fields)


def _split_defaultdict(value: defaultdict[Any, Any]) -> tuple[dict[Any, Any], str | None]:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return items(value), name
    raise Unfit("its default_factory is not a built-in type (dict(value) can be stored)")


@builds("!defaultdict", "collections:defaultdict", _split_defaultdict)
def _defaultdict(content: dict[Any, Any], factory: str | None) -> Any:
    if factory not in _FACTORIES:
        raise Unfit(f"its factory must be one of {', '.join(filter(None, _FACTORIES))}")
    return defaultdict(_FACTORIES[factory], content)


def _terms(numerator: int, denominator: int) -> tuple[int, int]:
    if max(numerator.bit_length(), denominator.bit_length()) > MAX_FRACTION_BITS:
        raise Unfit(f"its terms are past the limit of {MAX_FRACTION_BITS:,} bits")
    return numerator, denominator


@builds("!fraction", "fractions:Fraction", lambda number: _terms(*number.as_integer_ratio()))
def _fraction(numerator: int, denominator: int) -> Any:
    return lazy("fractions:Fraction")(*_terms(numerator, denominator))


def _source(pattern: Any, flags: int) -> tuple[Any, int]:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise Unfit(f"it is past the limit of {MAX_PATTERN_LENGTH:,} characters")
    if flags & re.DEBUG:
        raise Unfit("re.DEBUG would print while loading")
    return pattern, flags


@builds("!pattern", "re:Pattern", lambda compiled: _source(compiled.pattern, compiled.flags))
def _pattern(pattern: str | bytes, flags: int) -> Any:
    return re.compile(*_source(pattern, flags))


def _signal(name: str) -> type:
    """These are in the args of the decimal module's errors."""
    import decimal

    signal: Any = vars(decimal).get(name)
    if type(signal) is not type or not issubclass(signal, decimal.DecimalException):
        raise Unfit("the only classes that are stored are the decimal module's signals")
    return signal


def _split_signal(cls: type) -> str:
    return _signal(label_of(cls).removeprefix("decimal:")).__name__


define("!decimal.signal", "builtins:type", _split_signal, _signal, str)


@cache
def _real(name: str) -> Any:
    """The standard library's class, even while freezegun has put a subclass in its place."""
    return next(cls for cls in getattr(dt, name).__mro__ if cls.__module__ == "datetime")


def _seconds(offset: dt.timedelta) -> int | float:
    return offset.total_seconds() if offset.microseconds else int(offset.total_seconds())


def _split_offset(zone: Any) -> tuple[int | float, str | None]:
    unnamed = type(zone) is dt.timezone and len(zone.__getinitargs__()) == 1  # type: ignore[attr-defined]
    return _seconds(zone.utcoffset(None)), None if unnamed else zone.tzname(None)


def _split_moment(moment: dt.datetime | dt.time) -> str | list[Any]:
    zone, text = moment.tzinfo, moment.isoformat()
    seconds, name = _split_offset(zone) if type(zone) is dt.timezone else (0, zone)
    is_all_said = not moment.fold and name is None and type(seconds) is int
    return text if is_all_said else [text, zone, moment.fold]


def _moment(name: str, payload: str | list[Any]) -> Any:
    if isinstance(payload, str):
        return _real(name).fromisoformat(payload)
    text, zone, fold = payload
    written = _real(name).fromisoformat(text)
    moment = written.replace(tzinfo=zone, fold=fold)
    if moment.isoformat() == text or moment.utcoffset() == written.utcoffset():
        return moment
    if label_of(type(zone)) == "dateutil:tzlocal":
        # Recorded on a machine in another zone. The instant and the wall time both survive.
        return moment.replace(tzinfo=lazy("dateutil.tz:tzoffset")(None, written.utcoffset()))
    raise Unfit(f"this machine's rules for {zone} give {moment.isoformat()}, not {text}")


for _kind in "datetime", "time":
    _labels = f"datetime:{_kind} freezegun:Fake{_kind.title()}"
    define(f"!{_kind}", _labels, _split_moment, partial(_moment, _kind), str | list)
by_arguments("!timedelta", "datetime:timedelta", days=int, seconds=int, microseconds=int)
define("!dateutil.utc", "dateutil:tzutc", lambda _: (), lazy("dateutil.tz:tzutc"))
define("!dateutil.local", "dateutil:tzlocal", lambda _: (), lazy("dateutil.tz:tzlocal"))


@builds("!pytz.offset", "pytz:_FixedOffset", lambda zone: zone._minutes)
def _pytz_offset(minutes: int | float) -> Any:
    return lazy("pytz:FixedOffset")(minutes)


@builds("!date", "datetime:date freezegun:FakeDate", str)
def _date(text: str) -> Any:
    return _real("date").fromisoformat(text)


@builds("!timezone", "datetime:timezone", _split_offset)
def _timezone(seconds: int | float, name: str | None) -> Any:
    offset = dt.timedelta(seconds=seconds)
    return dt.timezone(offset) if name is None else dt.timezone(offset, name)


@builds("!pydantic.tz", "pydantic_core:TzInfo", lambda zone: _split_offset(zone)[0])
def _pydantic_offset(seconds: int) -> Any:
    return lazy("pydantic_core._pydantic_core:TzInfo")(seconds)


@builds("!dateutil.offset", "dateutil:tzoffset", _split_offset)
def _dateutil_offset(seconds: int | float, name: str | None) -> Any:
    return lazy("dateutil.tz:tzoffset")(name, seconds)


@builds("!bson.tz", "bson:FixedOffset", _split_offset)
def _bson_offset(seconds: int | float, name: str) -> Any:
    from bson.tz_util import FixedOffset, utc

    # FixedOffset compares by identity, and the driver hands out this one.
    return utc if (seconds, name) == (0, "UTC") else FixedOffset(dt.timedelta(0, seconds), name)


def _zone_key(key: str | None) -> str:
    # No dot and no leading slash: dateutil would open any path that it is given.
    if key is None or not re.fullmatch(r"[\w+-]+(/[\w+-]+){0,3}", key, re.ASCII):
        raise Unfit("it has no zone name such as Europe/Paris")
    return key


@builds("!zoneinfo", "zoneinfo:ZoneInfo", lambda zone: _zone_key(zone.key))
def _zoneinfo(key: str) -> Any:
    return lazy("zoneinfo:ZoneInfo")(_zone_key(key))


def _split_dateutil_zone(zone: Any) -> str:
    key: str = zone._filename.replace("\\", "/").rpartition("zoneinfo/")[2]
    if _dateutil_zone(key) != zone:
        raise Unfit(f"its rules are not those of {key}")
    return key


@builds("!dateutil.zone", "dateutil:tzfile", _split_dateutil_zone)
def _dateutil_zone(key: str) -> Any:
    if (zone := lazy("dateutil.tz:gettz")(_zone_key(key))) is None:
        raise Unfit(f"this machine has no time zone {key}")
    return zone


def _split_pytz_zone(zone: Any) -> tuple[Any, ...]:
    if not hasattr(zone, "_tzinfos"):  # one object for each offset that a zone has ever had
        return (zone.zone,)
    return zone.zone, _seconds(zone._utcoffset), _seconds(zone._dst), zone._tzname


@builds("!pytz.zone", "pytz:BaseTzInfo*", _split_pytz_zone)
def _pytz_zone(key: str, offset: int | None, dst: int | None, name: str | None) -> Any:
    zone = lazy("pytz:timezone")(_zone_key(key))
    if offset is None or dst is None:
        return zone
    return zone._tzinfos[dt.timedelta(seconds=offset), dt.timedelta(seconds=dst), name]

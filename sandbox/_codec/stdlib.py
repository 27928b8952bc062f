"""Tags for the standard library's scalars, containers and times, in any library's zones."""

import datetime as dt
import re
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

from sandbox._codec.classes import Tag, Unfit, label_of, lazy, restore

# Reducing a fraction and compiling a pattern are slow enough that a short line could stall a run.
MAX_FRACTION_BITS = 65_536
MAX_PATTERN_LENGTH = 4_096

# 603 digits: under the lowest limit that sys.set_int_max_str_digits accepts.
_MAX_DECIMAL_BITS = 2_000

_FACTORIES = {
    factory.__name__: factory
    for factory in (bool, bytes, dict, float, frozenset, int, list, set, str, tuple, Counter, deque)
}


def latin1(data: bytes | bytearray) -> str:
    """One character a byte, so that text inside bytes can be read, and redacted."""
    return data.decode("latin-1")


def items(mapping: Any) -> dict[Any, Any]:
    """A mapping as an exact dict, in its own order."""
    return dict(mapping.items())


def _split_int(number: int) -> str:
    return str(number) if number.bit_length() <= _MAX_DECIMAL_BITS else hex(number)


def _split_str(text: str) -> list[str | int]:
    pieces = enumerate(re.split("([\ud800-\udfff])", text))
    return [ord(piece) if index % 2 else piece for index, piece in pieces if piece]


def _build_str(pieces: list[Any]) -> str:
    return "".join(chr(piece) if type(piece) is int else piece for piece in pieces)


def _build_dict(pairs: list[Any]) -> dict[Any, Any]:
    if not all(type(pair) is list and len(pair) == 2 for pair in pairs):
        raise Unfit("each item must be a [key, value] pair")
    result = dict(pairs)
    if len(result) != len(pairs):
        raise Unfit("a key appears twice")
    return result


def _split_defaultdict(value: defaultdict[Any, Any]) -> tuple[dict[Any, Any], str | None]:
    if value.default_factory is None:
        return items(value), None
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return items(value), name
    raise Unfit("its default_factory is not a built-in type (dict(value) can be stored)")


def _build_defaultdict(content: dict[Any, Any], factory: str | None) -> defaultdict[Any, Any]:
    if factory is not None and factory not in _FACTORIES:
        raise Unfit(f"its factory must be one of {', '.join(_FACTORIES)}")
    return defaultdict(None if factory is None else _FACTORIES[factory], content)


def _fraction_terms(numerator: int, denominator: int) -> tuple[int, int]:
    if max(numerator.bit_length(), denominator.bit_length()) > MAX_FRACTION_BITS:
        raise Unfit(f"its terms are past the limit of {MAX_FRACTION_BITS:,} bits")
    return numerator, denominator


def _signal(name: str) -> type:
    import decimal

    signal: Any = vars(decimal).get(name)
    if type(signal) is not type or not issubclass(signal, decimal.DecimalException):
        raise Unfit("the only classes that are stored are the decimal module's signals")
    return signal


def _split_signal(cls: type) -> str:
    if _signal(cls.__name__) is not cls:
        raise Unfit("it is not the decimal module's signal of that name")
    return cls.__name__


def _pattern_parts(pattern: Any, flags: int) -> tuple[Any, int]:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise Unfit(f"it is past the limit of {MAX_PATTERN_LENGTH:,} characters")
    if flags & re.DEBUG:
        raise Unfit("re.DEBUG would print while loading")
    return pattern, flags


def _as_text(name: str, module: str, builder: str, *classes: str) -> Tag:
    types = " ".join(f"{module}:{cls}" for cls in classes or [builder])
    return Tag(name, types, str, str, lazy(module, builder))


# The writer picks these four itself, for the values of a JSON type that JSON can't hold.
INT = Tag("!int", "", str, _split_int, lambda text: int(text, 0))
FLOAT = Tag("!float", "", str, repr, float)
STR = Tag("!str", "", list, _split_str, _build_str)
DICT = Tag("!dict", "", list, lambda value: [list(pair) for pair in value.items()], _build_dict)


# No dot and no leading slash: dateutil would open any path that it is given.
_ZONE_KEY = re.compile(r"[\w+-]+(/[\w+-]+){0,3}", re.ASCII)


def _real(name: str) -> Any:
    """The standard library's class, even while freezegun has put a subclass in its place."""
    return next(cls for cls in getattr(dt, name).__mro__ if cls.__module__ == "datetime")


def _seconds(offset: dt.timedelta) -> int | float:
    return offset.total_seconds() if offset.microseconds else int(offset.total_seconds())


def _split_timezone(zone: Any) -> tuple[int | float, str | None]:
    offset, *name = zone.__getinitargs__()
    return _seconds(offset), name[0] if name else None


def _build_timezone(seconds: float, name: str | None) -> dt.timezone:
    offset = dt.timedelta(seconds=seconds)
    return dt.timezone(offset) if name is None else dt.timezone(offset, name)


def _iso_text_holds(zone: Any) -> bool:
    if type(zone) is not dt.timezone:
        return zone is None
    seconds, name = _split_timezone(zone)
    return name is None and type(seconds) is int


def _split_moment(moment: dt.datetime | dt.time) -> str | list[Any]:
    if not moment.fold and _iso_text_holds(moment.tzinfo):
        return moment.isoformat()
    return [moment.isoformat(), moment.tzinfo, moment.fold]


def _build_moment(name: str, payload: str | list[Any]) -> Any:
    if isinstance(payload, str):
        return _real(name).fromisoformat(payload)
    text, zone, fold = payload
    written = _real(name).fromisoformat(text)
    moment = written.replace(tzinfo=zone, fold=fold)
    if moment.isoformat() == text or moment.utcoffset() == written.utcoffset():
        return moment
    if label_of(type(zone)) == "dateutil:tzlocal":
        # Recorded on a machine in another zone. The instant and the wall time both survive.
        return moment.replace(tzinfo=lazy("dateutil.tz", "tzoffset")(None, written.utcoffset()))
    raise Unfit(f"this machine's rules for {zone} give {moment.isoformat()}, not {text}")


def _zone_key(key: str | None) -> str:
    if key is None or not _ZONE_KEY.fullmatch(key):
        raise Unfit("it has no zone name such as Europe/Paris")
    return key


def _split_dateutil_zone(zone: Any) -> str:
    key = _zone_key(zone._filename.replace("\\", "/").rpartition("zoneinfo/")[2])
    if _build_dateutil_zone(key) != zone:
        raise Unfit(f"its rules are not those of {key}")
    return key


def _build_dateutil_zone(key: str) -> Any:
    zone = lazy("dateutil.tz", "gettz")(_zone_key(key))
    if zone is None:
        raise Unfit(f"this machine has no time zone {key}")
    return zone


def _split_pytz_zone(zone: Any) -> tuple[Any, ...]:
    # pytz has one object for each offset that a zone has ever had.
    if not hasattr(zone, "_tzinfos"):
        return (zone.zone,)
    return zone.zone, _seconds(zone._utcoffset), _seconds(zone._dst), zone._tzname


def _build_pytz_zone(key: str, offset: int | None, dst: int | None, name: str | None) -> Any:
    zone = lazy("pytz", "timezone")(_zone_key(key))
    if offset is None or dst is None:
        return zone
    return zone._tzinfos[dt.timedelta(seconds=offset), dt.timedelta(seconds=dst), name]


def _build_bson_offset(seconds: float, name: str) -> Any:
    from bson.tz_util import FixedOffset, utc

    # FixedOffset compares by identity, and the driver hands out this one.
    if (seconds, name) == (0, "UTC"):
        return utc
    return FixedOffset(dt.timedelta(seconds=seconds), name)


def _split_offset(zone: Any) -> tuple[int | float, str | None]:
    return _seconds(zone.utcoffset(None)), zone.tzname(None)


def _offset(zone: Any) -> int | float:
    return _seconds(zone.utcoffset(None))


TAGS = (
    INT,
    FLOAT,
    STR,
    DICT,
    Tag("!tuple", "builtins:tuple", list, list, tuple),
    Tag("!set", "builtins:set", list, list, set),
    Tag("!frozenset", "builtins:frozenset", list, list, frozenset),
    Tag("!bytes", "builtins:bytes", str, latin1, lambda text: text.encode("latin-1")),
    Tag("!bytearray", "builtins:bytearray", str, latin1, lambda text: bytearray(text, "latin-1")),
    Tag("!complex", "builtins:complex", (float, float), lambda z: (z.real, z.imag), complex),
    Tag("!range", "builtins:range", (int, int, int), lambda r: (r.start, r.stop, r.step), range),
    Tag("!deque", "collections:deque", (list, int | None), lambda d: (list(d), d.maxlen), deque),
    Tag("!ordereddict", "collections:OrderedDict", dict, items, OrderedDict),
    Tag("!counter", "collections:Counter", dict, items, Counter),
    Tag("!mappingproxy", "builtins:mappingproxy", dict, items, MappingProxyType),
    Tag(
        "!defaultdict",
        "collections:defaultdict",
        (dict, str | None),
        _split_defaultdict,
        _build_defaultdict,
    ),
    Tag(
        "!namespace",
        "types:SimpleNamespace",
        dict,
        vars,
        lambda fields: SimpleNamespace(**fields),
        paths=(".",),
    ),
    Tag(
        "!process",
        "subprocess:CompletedProcess",
        dict,
        vars,
        lambda fields: restore(lazy("subprocess", "CompletedProcess")((), 0), fields),
        paths=(".",),
    ),
    Tag(
        "!decimal",
        "decimal:Decimal",
        str,
        lambda number: str(number).replace("e", "E"),  # the thread's context picks the case
        lazy("decimal", "Decimal"),
    ),
    Tag("!decimal.signal", "builtins:type", str, _split_signal, _signal),  # in its errors' args
    Tag(
        "!fraction",
        "fractions:Fraction",
        (int, int),
        lambda number: _fraction_terms(number.numerator, number.denominator),
        lambda *terms: lazy("fractions", "Fraction")(*_fraction_terms(*terms)),
    ),
    Tag(
        "!pattern",
        "re:Pattern",
        (str | bytes, int),
        lambda pattern: _pattern_parts(pattern.pattern, pattern.flags),
        lambda *parts: re.compile(*_pattern_parts(*parts)),
    ),
    Tag(
        "!path",
        "pathlib:PosixPath pathlib:WindowsPath",
        str,
        lambda path: path.as_posix(),
        lazy("pathlib", "Path"),
    ),
    _as_text("!pureposixpath", "pathlib", "PurePosixPath"),
    _as_text("!purewindowspath", "pathlib", "PureWindowsPath"),
    _as_text("!uuid", "uuid", "UUID"),
    _as_text("!ipaddress", "ipaddress", "ip_address", "IPv4Address", "IPv6Address"),
    _as_text("!ipnetwork", "ipaddress", "ip_network", "IPv4Network", "IPv6Network"),
    _as_text("!ipinterface", "ipaddress", "ip_interface", "IPv4Interface", "IPv6Interface"),
    Tag(
        "!datetime",
        "datetime:datetime freezegun:FakeDatetime",
        str | list,
        _split_moment,
        partial(_build_moment, "datetime"),
    ),
    Tag("!time", "datetime:time", str | list, _split_moment, partial(_build_moment, "time")),
    Tag(
        "!date",
        "datetime:date freezegun:FakeDate",
        str,
        lambda day: day.isoformat(),
        lambda text: _real("date").fromisoformat(text),
    ),
    Tag(
        "!timedelta",
        "datetime:timedelta",
        (int, int, int),
        lambda span: (span.days, span.seconds, span.microseconds),
        dt.timedelta,
    ),
    Tag(
        "!timezone",
        "datetime:timezone",
        (int | float, str | None),
        _split_timezone,
        _build_timezone,
    ),
    Tag(
        "!zoneinfo",
        "zoneinfo:ZoneInfo",
        str,
        lambda zone: _zone_key(zone.key),
        lambda key: lazy("zoneinfo", "ZoneInfo")(_zone_key(key)),
    ),
    Tag(
        "!pydantic.tz",
        "pydantic_core:TzInfo",
        int,
        _offset,
        lazy("pydantic_core._pydantic_core", "TzInfo"),
    ),
    Tag("!bson.tz", "bson:FixedOffset", (int | float, str), _split_offset, _build_bson_offset),
    Tag("!dateutil.utc", "dateutil:tzutc", (), lambda _: (), lazy("dateutil.tz", "tzutc")),
    Tag("!dateutil.local", "dateutil:tzlocal", (), lambda _: (), lazy("dateutil.tz", "tzlocal")),
    Tag(
        "!dateutil.offset",
        "dateutil:tzoffset",
        (int | float, str | None),
        _split_offset,
        lambda seconds, name: lazy("dateutil.tz", "tzoffset")(name, seconds),
    ),
    Tag("!dateutil.zone", "dateutil:tzfile", str, _split_dateutil_zone, _build_dateutil_zone),
    Tag(
        "!pytz.offset",
        "pytz:_FixedOffset",
        int | float,
        lambda zone: zone._minutes,
        lazy("pytz", "FixedOffset"),
    ),
    Tag(
        "!pytz.zone",
        "pytz:UTC pytz:zone",
        (str, int | None, int | None, str | None),
        _split_pytz_zone,
        _build_pytz_zone,
    ),
)

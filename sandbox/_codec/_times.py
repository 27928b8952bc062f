"""Tags for dates, times and the time zones of the libraries that tools get them from."""

import datetime as dt
import re
from functools import partial
from typing import Any

from sandbox._codec._classes import label_of
from sandbox._codec._tag import Tag, Unfit, lazy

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

"""Tags for the values of database drivers, pydantic and PIL. No validator runs on the way back."""

import base64
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from types import SimpleNamespace
from typing import Any

from sandbox._codec.classes import attributes, is_bare, is_inert, restore
from sandbox._codec.stdlib import items, latin1
from sandbox._codec.tags import Fields, Unfit, as_text, builds, by_arguments, define, inherits, lazy
from sandbox._inspect.attributes import native_base

Columns = dict[str, Any] | list[list[Any]]  # pairs, if a join repeats a name

MAX_IMAGE_BYTES = 128 * 2**20

# These hold nothing but their attributes, and perhaps the items of a tuple or a list.
_POSTGRES_VALUES = (
    *("psycopg2:Range", "psycopg:Range", "psycopg:Multirange", "sqlalchemy:MultiRange"),
    *("asyncpg:Range", "asyncpg:BitString", "asyncpg:Point", "asyncpg:Line", "asyncpg:Box"),
    *("asyncpg:LineSegment", "asyncpg:Path", "asyncpg:Circle"),
)


def _columns(names: Any, row: Any) -> Columns:
    pairs = [[str(name), item] for name, item in zip(names, row, strict=True)]
    return named if len(named := dict(pairs)) == len(pairs) else pairs


def _apart(columns: Columns) -> tuple[list[str], tuple[Any, ...]]:
    pairs: Any = columns.items() if type(columns) is dict else columns
    return [name for name, _ in pairs], tuple(item for _, item in pairs)


@builds("!sqlalchemy.row", "sqlalchemy:Row", lambda row: _columns(row._fields, row))
def _sqlalchemy_row(columns: Columns) -> Any:
    names, values = _apart(columns)
    return lazy("sqlalchemy.engine:result_tuple")(names)(values)


@builds("!sqlalchemy.mapping", "sqlalchemy:RowMapping", lambda row: {str(n): row[n] for n in row})
def _sqlalchemy_mapping(columns: Fields) -> Any:
    return _sqlalchemy_row(columns)._mapping


@builds("!sqlite.row", "sqlite3:Row", lambda row: _columns(row.keys(), row))
def _sqlite_row(columns: Columns) -> Any:
    names, values = _apart(columns)
    # Only a cursor can name a row's columns.
    query = "select " + ", ".join('null as "{}"'.format(name.replace('"', '""')) for name in names)
    with closing(lazy("sqlite3:connect")(":memory:")) as connection:
        return lazy("sqlite3:Row")(connection.execute(query), values)


class _Places(dict[str, int]):
    """Where each name is in a row. asyncpg lists the columns by iterating, so repeats must show."""

    def __init__(self, names: list[str]) -> None:
        super().__init__((name, place) for place, name in enumerate(names))
        self._names = names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)


@builds("!asyncpg.record", "asyncpg:Record", lambda row: _columns(row.keys(), row))
def _asyncpg_record(columns: Columns) -> Any:
    names, values = _apart(columns)
    return lazy("asyncpg.protocol.protocol:_create_record")(_Places(names), values)


def _split_psycopg2_row(row: Any) -> tuple[Columns, list[str] | None]:
    # Of columns with one name, it remembers the place of the last and the order of the first.
    names = {place: name for name, place in row._index.items()}
    order = list(row._index) if len(names) < len(row) else None
    return _columns([names.get(place, "") for place in range(len(row))], row), order


@builds("!psycopg2.row", "psycopg2:DictRow", _split_psycopg2_row)
def _psycopg2_row(columns: Columns, order: list[str] | None) -> Any:
    names, values = _apart(columns)
    index = {name: names.index(name) for name in order or names}
    row = lazy("psycopg2.extras:DictRow")(SimpleNamespace(index=index, description=names))
    row[:] = values
    return row


def _split_postgres_value(value: Any) -> tuple[Fields, list[Any] | None]:
    return attributes(value), list(value) if isinstance(value, tuple | list) else None


def _is_postgres_value(cls: type) -> bool:
    return inherits(cls, *_POSTGRES_VALUES) and is_inert(cls)


@builds("!postgres", _is_postgres_value, _split_postgres_value)
def _postgres_value(cls: Any, fields: Fields, content: list[Any] | None) -> Any:
    base: Any = native_base(cls)
    value = tuple.__new__(cls, content or ()) if base is tuple else base.__new__(cls)
    if base is list:
        list.extend(value, content or ())
    return restore(value, fields)


define("!psycopg2.dict", "psycopg2:RealDictRow", items, lazy("psycopg2.extras:RealDictRow"), dict)
define("!asyncpg.uuid", "asyncpg:UUID", str, lazy("asyncpg.pgproto.pgproto:UUID"), str)

as_text("!bson.objectid", "bson:ObjectId")
as_text("!bson.decimal128", "bson:Decimal128")
define("!bson.int64", "bson:Int64", int, lazy("bson:Int64"), int)
define("!bson.datetimems", "bson:DatetimeMS", int, lazy("bson:DatetimeMS"), int)
define("!bson.son", "bson:SON", items, lazy("bson:SON"), dict)
define("!bson.minkey", "bson:MinKey", lambda _: (), lazy("bson:MinKey"))
define("!bson.maxkey", "bson:MaxKey", lambda _: (), lazy("bson:MaxKey"))
define("!bson.code", "bson:Code", lambda c: (str(c), c.scope), lazy("bson:Code"), str, dict | None)
by_arguments("!bson.timestamp", "bson:Timestamp", time=int, inc=int)
by_arguments("!bson.regex", "bson:Regex", pattern=str | bytes, flags=int)


def _split_dbref(ref: Any) -> tuple[Any, ...]:
    extra = {k: v for k, v in ref.as_doc().items() if k not in ("$ref", "$id", "$db")}
    return ref.collection, ref.id, ref.database, extra or None


@builds("!bson.dbref", "bson:DBRef", _split_dbref)
def _dbref(collection: str, key: Any, database: str | None, extra: Fields | None) -> Any:
    return lazy("bson:DBRef")(collection, key, database, extra)


@builds("!bson.binary", "bson:Binary", lambda data: (latin1(data), data.subtype))
def _binary(text: str, subtype: int) -> Any:
    return lazy("bson:Binary")(text.encode("latin-1"), subtype)


def _result(kind: str, first: str, shape: Any, *flags: str) -> None:
    """A result is stored as its constructor's arguments, which outlive its private names."""

    def split(result: Any) -> list[Any]:
        # The public properties raise if the write was not acknowledged.
        held = {slot.rpartition("__")[2]: item for slot, item in attributes(result).items()}
        return [held[argument] for argument in (first, "acknowledged", *flags)]

    build, shapes = lazy(f"pymongo.results:{kind}Result"), [shape, bool, *[bool] * len(flags)]
    define(f"!pymongo.{kind.lower()}", f"pymongo:{kind}Result", split, build, *shapes)


_result("InsertOne", "inserted_id", object)
_result("InsertMany", "inserted_ids", list)
_result("Update", "raw_result", dict | None, "in_client_bulk")
_result("Delete", "raw_result", dict | None)
_result("BulkWrite", "bulk_api_result", dict | None)
_result("ClientBulkWrite", "bulk_api_result", dict | None, "has_verbose_results")

by_arguments("!pydantic.nameemail", "pydantic:NameEmail", name=str, email=str)
define("!pydantic.bytesize", "pydantic:ByteSize", int, lazy("pydantic:ByteSize"), int)


def _is_secret(cls: type) -> bool:
    return inherits(cls, "pydantic:_SecretBase") and is_bare(cls)


@builds("!pydantic.secret", _is_secret, lambda secret: (secret._secret_value,))
def _secret(cls: Any, held: Any) -> Any:
    return restore(object.__new__(cls), {"_secret_value": held})


def _is_url(cls: type) -> bool:
    if inherits(cls, "pydantic:_BaseUrl", "pydantic:_BaseMultiHostUrl"):
        return is_bare(cls)
    return inherits(cls, "pydantic_core:Url", "pydantic_core:MultiHostUrl") and len(cls.__mro__) < 3


@builds("!pydantic.url", _is_url, lambda url: (str(url),))
def _url(cls: Any, text: str) -> Any:
    has_hosts = inherits(cls, "pydantic:_BaseMultiHostUrl", "pydantic_core:MultiHostUrl")
    parse = lazy("pydantic_core:MultiHostUrl" if has_hosts else "pydantic_core:Url")
    if str(url := parse(text)) != text and str(url).replace("/", "") == text.replace("/", ""):
        url = parse(text, preserve_empty_path=True)
    return url if type(url) is cls else restore(object.__new__(cls), {"_url": url})


def _split_line(line: Any) -> list[Any]:
    # The input sits under its field's name, where redaction by name looks for it. That of a
    # missing field is the object around it.
    is_the_fields = line["loc"] and not line["type"].startswith("missing")
    given = {str(line["loc"][-1]) if is_the_fields else "": line["input"]}
    own_message = None if "url" in line else line["msg"]  # only pydantic's own errors have a URL
    return [line["type"], list(line["loc"]), given, line.get("ctx"), own_message]


def _line(parts: Any) -> Fields:
    match parts:
        case [kind, list(loc), dict(given), context, message] if len(given) == 1:
            line = {"type": kind, "loc": tuple(loc), "input": next(iter(given.values()))}
            if message is None:
                return line if context is None else line | {"ctx": context}
            return line | {
                "type": lazy("pydantic_core:PydanticCustomError")(kind, message, context)
            }
    raise Unfit("each error must be [type, location, {field: input}, context, message]")


def _split_invalid(error: Any) -> tuple[Any, ...]:
    lines = list(map(_split_line, error.errors()))
    # The error does not expose these two settings, but its text shows them.
    for source, hidden in product(("python", "json"), (False, True)):
        parts = (error.title, lines, source, hidden, attributes(error) or None)
        if str(_invalid(*parts)) == str(error):
            return parts
    raise Unfit("pydantic does not give the same message for the same errors")


@builds("!pydantic.error", "pydantic_core:ValidationError", _split_invalid)
def _invalid(title: str, lines: list[Any], source: str, hidden: bool, fields: Fields | None) -> Any:
    from pydantic_core import ValidationError

    make: Any = ValidationError.from_exception_data
    return restore(make(title, list(map(_line, lines)), source, hidden), fields or {})


def _split_image(image: Any) -> tuple[Any, ...]:
    if getattr(image, "n_frames", 1) > 1:
        raise Unfit("it has several frames")
    if len(pixels := image.tobytes()) > MAX_IMAGE_BYTES:
        raise Unfit(f"its pixels are past the limit of {MAX_IMAGE_BYTES:,} bytes")
    palette = image.palette and [image.palette.mode, image.getpalette(image.palette.mode)]
    info = {name: item for name, item in image.info.items() if _is_plain(item)}
    packed = base64.b64encode(zlib.compress(pixels)).decode()
    return image.mode, *image.size, packed, image.format, palette, info or None


def _is_plain(item: Any) -> bool:
    kind = type(item)
    return all(map(_is_plain, item)) if kind is tuple else kind in (str, bytes, int, float)


def _image(mode: str, width: int, height: int, packed: str, *more: Any) -> Any:
    pixels = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_IMAGE_BYTES)
    if width * height > 8 * len(pixels):
        raise Unfit("it has fewer pixels than its size says")
    image = lazy("PIL.Image:frombytes")(mode, (width, height), pixels)
    image.format, palette, info = more
    image.info = info or {}
    if palette:
        image.putpalette(palette[1], palette[0])
    return image


_IMAGE = (str, int, int, str, str | None, list | None, dict | None)
define("!pil.image", "PIL:Image*", _split_image, _image, *_IMAGE)

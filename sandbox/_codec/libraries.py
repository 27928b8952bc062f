"""Tags for pydantic, pymongo, SQL rows and PIL. No validator runs on the way back."""

import base64
import zlib
from contextlib import closing
from itertools import product
from typing import Any

from sandbox._codec.classes import (
    ClassTag,
    Tag,
    Unfit,
    attributes,
    inherits,
    is_bare,
    lazy,
    require,
    restore,
    slots,
)
from sandbox._codec.stdlib import items, latin1

MAX_IMAGE_BYTES = 128 * 2**20

_PLAIN = (str, bytes, int, float)
_EXTRA, _PRIVATE, _SET = "__pydantic_extra__", "__pydantic_private__", "__pydantic_fields_set__"
_CORE_URLS = ("pydantic_core._pydantic_core:Url", "pydantic_core._pydantic_core:MultiHostUrl")
_ONE_HOST, _MANY_HOSTS = "pydantic.networks:_BaseUrl", "pydantic.networks:_BaseMultiHostUrl"


def _split_model(model: Any) -> tuple[Any, ...]:
    fields = attributes(model)
    extra, private, given = (fields.pop(name, None) for name in (_EXTRA, _PRIVATE, _SET))
    require(type(model).__pydantic_fields__, fields)
    unset = sorted({*fields, *(extra or ())} ^ set(given or ()))
    return fields, unset or None, extra, private


def _build_model(cls: Any, fields: dict[str, Any], unset: Any, extra: Any, private: Any) -> Any:
    require(cls.__pydantic_fields__, fields)
    given = {*fields, *(extra or ())} ^ set(unset or ())
    state = {_SET: given, _EXTRA: extra, _PRIVATE: private}
    # A RootModel has no slot for extras or private attributes.
    state = {name: item for name, item in state.items() if name in slots(cls) or item is not None}
    return restore(object.__new__(cls), fields | state)


def _is_url(cls: Any) -> bool:
    if inherits(cls, _ONE_HOST, _MANY_HOSTS):
        return is_bare(cls)
    return inherits(cls, *_CORE_URLS) and cls.__base__ is object


def _build_url(cls: Any, text: str) -> Any:
    from pydantic_core import MultiHostUrl, Url

    core: Any = MultiHostUrl if inherits(cls, _MANY_HOSTS, _CORE_URLS[1]) else Url
    url = core(text)
    if str(url) != text and str(url).replace("/", "") == text.replace("/", ""):
        url = core(text, preserve_empty_path=True)
    return url if cls is core else restore(object.__new__(cls), {"_url": url})


def _split_line(line: Any) -> list[Any]:
    # The input sits under its field's name, where redaction by name looks for it. That of a
    # missing field is the object around it.
    is_the_fields = line["loc"] and not line["type"].startswith("missing")
    given = {str(line["loc"][-1]) if is_the_fields else "": line["input"]}
    own_message = None if "url" in line else line["msg"]  # only pydantic's own errors have a URL
    return [line["type"], list(line["loc"]), given, line.get("ctx"), own_message]


def _build_line(kind: str, loc: Any, given: Any, context: Any, message: str | None) -> Any:
    if type(loc) is not list or type(given) is not dict or len(given) != 1:
        raise Unfit("each error must be [type, location, {field: input}, context, message]")
    line = {"type": kind, "loc": tuple(loc), "input": next(iter(given.values()))}
    if message is not None:
        return line | {"type": lazy("pydantic_core", "PydanticCustomError")(kind, message, context)}
    return line if context is None else line | {"ctx": context}


def _split_validation_error(error: Any) -> tuple[Any, ...]:
    lines = [_split_line(line) for line in error.errors()]
    # The error does not expose these two settings, but its text shows them.
    for source, hidden in product(("python", "json"), (False, True)):
        parts = (error.title, lines, source, hidden, attributes(error) or None)
        if str(_build_validation_error(*parts)) == str(error):
            return parts
    raise Unfit("pydantic does not give the same message for the same errors")


def _build_validation_error(title: str, lines: Any, source: Any, hidden: bool, fields: Any) -> Any:
    from pydantic_core import ValidationError

    if not all(type(line) is list for line in lines):
        raise Unfit("each error must be a list")
    details = [_build_line(*line) for line in lines]
    error = ValidationError.from_exception_data(title, details, source, hidden)
    return restore(error, fields or {})


def _bson(cls: str, shape: Any, split: Any, build: Any = None) -> Tag:
    return Tag(f"!bson.{cls.lower()}", f"bson:{cls}", shape, split, build or lazy("bson", cls))


def _split_dbref(ref: Any) -> tuple[Any, ...]:
    extra = {k: v for k, v in ref.as_doc().items() if k not in ("$ref", "$id", "$db")}
    return ref.collection, ref.id, ref.database, extra or None


def _result(name: str, cls: str, **arguments: Any) -> Tag:
    """A result is stored as its constructor's arguments, which outlive its private names."""

    def split(result: Any) -> tuple[Any, ...]:
        # The public properties raise if the write was not acknowledged.
        held = {slot.rpartition("__")[2]: item for slot, item in attributes(result).items()}
        return tuple(held[argument] for argument in arguments)

    shape = tuple(arguments.values())
    return Tag(f"!pymongo.{name}", f"pymongo:{cls}", shape, split, lazy("pymongo.results", cls))


def _split_row(row: Any) -> dict[str, Any] | list[list[Any]]:
    names = row._fields if hasattr(type(row), "_fields") else row.keys()
    pairs = [[str(name), item] for name, item in zip(names, row, strict=True)]
    named = dict(pairs)
    return named if len(named) == len(pairs) else pairs  # a join may repeat a name


def _build_row(columns: Any) -> Any:
    pairs = list(columns.items()) if type(columns) is dict else columns
    make = lazy("sqlalchemy.engine", "result_tuple")([name for name, _ in pairs])
    return make([item for _, item in pairs])


def _build_sqlite_row(columns: Any) -> Any:
    import sqlite3

    pairs = list(columns.items()) if type(columns) is dict else columns
    # Only a cursor can name a row's columns.
    names = ", ".join('null as "{}"'.format(name.replace('"', '""')) for name, _ in pairs)
    with closing(sqlite3.connect(":memory:")) as connection:
        return sqlite3.Row(connection.execute(f"select {names}"), tuple(item for _, item in pairs))


def _split_image(image: Any) -> tuple[Any, ...]:
    if getattr(image, "n_frames", 1) > 1:
        raise Unfit("it has several frames")
    pixels = image.tobytes()
    if len(pixels) > MAX_IMAGE_BYTES:
        raise Unfit(f"its pixels are past the limit of {MAX_IMAGE_BYTES:,} bytes")
    palette = image.palette and [image.palette.mode, image.getpalette(image.palette.mode)]
    info = {name: item for name, item in image.info.items() if _is_plain(item)}
    packed = base64.b64encode(zlib.compress(pixels)).decode()
    return image.mode, *image.size, packed, image.format, palette, info or None


def _is_plain(item: Any) -> bool:
    return all(map(_is_plain, item)) if type(item) is tuple else type(item) in _PLAIN


def _build_image(mode: str, width: int, height: int, packed: str, *more: Any) -> Any:
    pixels = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_IMAGE_BYTES)
    if width * height > 8 * len(pixels):
        raise Unfit("it has fewer pixels than its size says")
    image = lazy("PIL.Image", "frombytes")(mode, (width, height), pixels)
    image.format, palette, info = more
    image.info = info or {}
    if palette:
        image.putpalette(palette[1], palette[0])
    return image


TAGS = (
    Tag("!sqlite.row", "sqlite3:Row", dict | list, _split_row, _build_sqlite_row),
    Tag("!sqlalchemy.row", "sqlalchemy:Row", dict | list, _split_row, _build_row),
    Tag(
        "!sqlalchemy.mapping",
        "sqlalchemy:RowMapping",
        dict,
        lambda row: {str(name): item for name, item in row.items()},
        lambda columns: _build_row(columns)._mapping,
    ),
    Tag(
        "!pil.image",
        "PIL:Image",
        (str, int, int, str, str | None, list | None, dict | None),
        _split_image,
        _build_image,
    ),
    ClassTag(
        "!model",
        lambda cls: inherits(cls, "pydantic.main:BaseModel") and is_bare(cls),
        (dict, list | None, dict | None, dict | None),
        _split_model,
        _build_model,
        paths=(".", "", ".", "."),
    ),
    ClassTag(
        "!pydantic.secret",
        lambda cls: inherits(cls, "pydantic.types:_SecretBase") and is_bare(cls),
        (object,),
        lambda secret: (secret._secret_value,),
        lambda cls, held: restore(object.__new__(cls), {"_secret_value": held}),
        paths=(".get_secret_value()",),
        home="pydantic.types",
    ),
    ClassTag(
        "!pydantic.url",
        _is_url,
        (str,),
        lambda url: (str(url),),
        _build_url,
        home="pydantic.networks",
    ),
    Tag(
        "!pydantic.nameemail",
        "pydantic:NameEmail",
        (str, str),
        lambda address: (address.name, address.email),
        lazy("pydantic", "NameEmail"),
    ),
    Tag("!pydantic.bytesize", "pydantic:ByteSize", int, int, lazy("pydantic", "ByteSize")),
    Tag(
        "!pydantic.error",
        "pydantic_core:ValidationError",
        (str, list, str, bool, dict | None),
        _split_validation_error,
        _build_validation_error,
        paths=("", ".errors()", "", "", "."),
    ),
    _bson("ObjectId", str, str),
    _bson("Decimal128", str, str),
    _bson("Int64", int, int),
    _bson("DatetimeMS", int, int),
    _bson("SON", dict, items),
    _bson("MinKey", (), lambda _: ()),
    _bson("MaxKey", (), lambda _: ()),
    _bson("Timestamp", (int, int), lambda stamp: (stamp.time, stamp.inc)),
    _bson("Regex", (str | bytes, int), lambda regex: (regex.pattern, regex.flags)),
    _bson("Code", (str, dict | None), lambda code: (str(code), code.scope)),
    _bson("DBRef", (str, object, str | None, dict | None), _split_dbref),
    _bson(
        "Binary",
        (str, int),
        lambda data: (latin1(data), data.subtype),
        lambda text, subtype: lazy("bson", "Binary")(text.encode("latin-1"), subtype),
    ),
    _result("insertone", "InsertOneResult", inserted_id=object, acknowledged=bool),
    _result("insertmany", "InsertManyResult", inserted_ids=list, acknowledged=bool),
    _result(
        "update", "UpdateResult", raw_result=dict | None, acknowledged=bool, in_client_bulk=bool
    ),
    _result("delete", "DeleteResult", raw_result=dict | None, acknowledged=bool),
    _result("bulkwrite", "BulkWriteResult", bulk_api_result=dict | None, acknowledged=bool),
    _result(
        "clientbulkwrite",
        "ClientBulkWriteResult",
        bulk_api_result=dict | None,
        acknowledged=bool,
        has_verbose_results=bool,
    ),
)

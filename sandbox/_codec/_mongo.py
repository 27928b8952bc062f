"""Tags for BSON's types and for the results of pymongo's writes."""

from typing import Any

from sandbox._codec._objects import attributes
from sandbox._codec._stdlib import items, latin1
from sandbox._codec._tag import Tag, lazy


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


TAGS = (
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

"""Tags for numpy and pandas. Cells are stored as Python's values, which redaction can read."""

import datetime as dt
from contextlib import suppress
from typing import Any

from sandbox._codec.tags import MAX_BYTES, Fields, Items, Unfit, builds, by_arguments, define, lazy


def _split_numpy_type(dtype: Any) -> Any:
    spelled = dtype.descr if dtype.names else dtype.str
    if repr(_numpy_type(spelled)) != repr(dtype):
        raise Unfit(f"numpy can't make the type {dtype} from its name")
    return spelled


@builds("!numpy.dtype", "numpy:dtype*", _split_numpy_type)
def _numpy_type(spelled: str | Items) -> Any:
    return lazy("numpy:dtype")(spelled)


@builds("!numpy.array", "numpy:ndarray", lambda a: (a.ravel().tolist(), a.dtype, list(a.shape)))
def _array(cells: Items, dtype: Any, shape: list[int]) -> Any:
    if dtype.itemsize * len(cells) > 4 * MAX_BYTES:
        raise Unfit(f"it is past the limit of {4 * MAX_BYTES:,} bytes")
    dtype = _holding(cells, dtype)
    return lazy("numpy:fromiter")(cells, dtype if dtype.itemsize else "U1").reshape(shape)


def _split_scalar(scalar: Any) -> tuple[Any, Any]:
    if scalar.dtype.char in "gG":
        raise Unfit("it is more precise than Python's numbers")
    return scalar.item(), scalar.dtype


@builds("!numpy.scalar", "numpy:generic*", _split_scalar)
def _scalar(item: Any, dtype: Any) -> Any:
    return _array([item], dtype, [])[()]


def _holding(cells: Items, dtype: Any) -> Any:
    """A placeholder may stand where a secret was, and be longer, or text among numbers."""
    hides = any(type(c) is str and c.startswith(("~redacted.", "~pseudonym.")) for c in cells)
    return _numpy_type("O") if hides and dtype.name not in ("str", "string") else dtype


def _split_pandas_type(dtype: Any) -> str:
    stored_as = f"{dtype}[{getattr(dtype, 'storage', '')}]"
    for name in str(dtype), stored_as, str(dtype).replace("string[", "utf8["):
        with suppress(TypeError, ValueError, NotImplementedError):
            if _pandas_type(name) == dtype:
                return name
    raise Unfit(f"pandas can't make the type {dtype} from its name")


@builds("!pandas.dtype", "pandas:ExtensionDtype*", _split_pandas_type)
def _pandas_type(name: str) -> Any:
    if "dateutil/" in name:
        raise Unfit("its time zone names a file")
    return lazy("pandas.api.types:pandas_dtype")(name)


by_arguments("!pandas.categories", "pandas:CategoricalDtype", categories=object, ordered=bool)
by_arguments("!pandas.zoned", "pandas:DatetimeTZDtype", unit=str, tz=dt.tzinfo)
by_arguments("!pandas.interval", "pandas:Interval", left=object, right=object, closed=str)
by_arguments("!pandas.timedelta", "pandas:Timedelta", asm8=object)
define("!pandas.nat", "pandas:NaTType", lambda _: (), lambda: lazy("pandas:Timestamp")("NaT"))
define("!pandas.na", "pandas:NAType", lambda _: (), lambda: _pandas_type("Int64").na_value)


@builds("!pandas.timestamp", "pandas:Timestamp", lambda at: (at.isoformat(), at.unit, at.tz))
def _timestamp(text: str, unit: str, zone: dt.tzinfo | None) -> Any:
    moment = lazy("pandas:Timestamp")(text).as_unit(unit)
    return moment if zone is None else moment.tz_convert(zone)


@builds("!pandas.period", "pandas:Period", lambda period: (period.ordinal, period.freq))
def _period(ordinal: int, frequency: Any) -> Any:
    return lazy("pandas:Period")(ordinal=ordinal, freq=frequency)


def _split_offset(offset: Any) -> Any:
    with suppress(ValueError):
        if repr(made := _offset(offset.freqstr)) == repr(offset) and made == offset:
            return offset.freqstr
    raise Unfit("pandas can't make it from its name")


@builds("!pandas.offset", "pandas:BaseOffset*", _split_offset)
def _offset(name: str) -> Any:
    return lazy("pandas.tseries.frequencies:to_offset")(name)


def _cells(values: Any) -> tuple[Items, Any]:
    """Of a series, an index or an array."""
    series = lazy("pandas:Series")(values, dtype=values.dtype).reset_index(drop=True)
    cells, dtype = series.tolist(), series.dtype
    if hasattr(dtype, "na_value") and not _column(cells, dtype).equals(series):
        raise Unfit(f"pandas does not give the same {dtype} values for the same cells")
    return cells, dtype


def _column(cells: Items, dtype: Any) -> Any:
    return lazy("pandas:Series")(cells, dtype=_holding(cells, dtype))


@builds("!pandas.array", "pandas:ExtensionArray*", _cells)
def _pandas_array(cells: Items, dtype: Any) -> Any:
    return _column(cells, dtype).array


def _split_index(index: Any) -> tuple[Any, ...]:
    cells, dtype = _cells(index)
    return {str(index.name or ""): cells}, dtype, index.name, getattr(index, "freq", None)


@builds("!pandas.index", "pandas:Index*", _split_index)
def _index(labels: Fields, dtype: Any, name: Any, frequency: Any) -> Any:
    column = _column(labels.popitem()[1], dtype)
    index = lazy("pandas:Index")(column, dtype=column.dtype, name=name)
    if getattr(index, "freq", frequency) is None:
        index.freq = frequency
    return index


@builds("!pandas.range", "pandas:RangeIndex", lambda i: (range(i.start, i.stop, i.step), i.name))
def _range(numbers: range, name: Any) -> Any:
    return lazy("pandas:RangeIndex")(numbers, name=name)


@builds("!pandas.levels", "pandas:MultiIndex", lambda index: ([*index.levels], [*index.codes]))
def _levels(levels: Items, codes: Items) -> Any:
    return lazy("pandas:MultiIndex")(levels, codes, names=[level.name for level in levels])


def _split_frame(frame: Any) -> tuple[Any, ...]:
    """Each cell is under its column's name, and its row's if that is text, for redaction."""
    columns, names = [_cells(column) for _, column in frame.items()], list(map(str, frame.columns))
    if len(set(names)) < len(names):
        names = [f"{place}.{name}" for place, name in enumerate(names)]
    cells = zip(*(cells for cells, _ in columns), strict=True)
    rows: Items = [dict(zip(names, row, strict=True)) for row in cells]
    if rows and frame.index.inferred_type == "string":
        rows = [[{label: row}] for label, row in zip(frame.index, rows, strict=True)]
    return rows, [dtype for _, dtype in columns], frame.index, frame.columns, frame.attrs or None


@builds("!pandas.frame", "pandas:DataFrame", _split_frame)
def _frame(rows: Items, dtypes: Items, index: Any, names: Any, attrs: Fields | None) -> Any:
    cells = [[*(row if type(row) is dict else row[0].popitem()[1]).values()] for row in rows]
    columns = {at: _column([row[at] for row in cells], dtype) for at, dtype in enumerate(dtypes)}
    frame = lazy("pandas:DataFrame")(columns, index=None if columns else index)
    frame.index, frame.columns, frame.attrs = index, names, attrs or {}
    return frame


def _split_series(series: Any) -> tuple[Any, Any]:
    return series.to_frame(series.name if type(series.name) is str else "value"), series.name


@builds("!pandas.series", "pandas:Series", _split_series)
def _series(frame: Any, name: Any) -> Any:
    series = frame.iloc[:, 0].copy()
    series.name = name
    return series

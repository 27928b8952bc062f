"""numpy's and pandas' values need no codec."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pytest

from sandbox import CassetteError, CassetteMiss, Sandbox
from tests.codec.test_libraries import served

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

DAYS = pd.date_range("2020-10-24 02:30", periods=3)
ARRAYS = [
    *(np.array([1, 0, 3], kind) for kind in ("i1", ">i4", "u8", "f2", "f4", "c8", "?", "S3", "U4")),
    *(np.array([1, "NaT", 3], f"m8[{unit}]") for unit in ("ns", "us", "D")),
    *(np.array(["2020-01-02", "NaT", "1960"], f"M8[{unit}]") for unit in ("ns", "s", "D", "M")),
    np.array([0.1, np.nan, -np.inf]),
    np.array([2**64 - 1], "u8"),
    np.array(["", "é"]),
    np.array([[1], (2, 3), {"a": Decimal(1)}], object),
    np.array([(1, "a", [1.5, 2])], [("n", "i4"), ("word", "U2"), ("pair", "f8", 2)]),
    np.arange(6).reshape(2, 3).T,
    np.empty((0, 3)),
    np.array(7),
]
COLUMNS = [
    *(pd.Series([1, 0, 3], dtype=kind) for kind in ("int8", "uint64", "float32", "bool", "object")),
    *(
        pd.Series([1, None, 0], dtype=kind)
        for kind in ("float64", "Int32", "Float64", "boolean", "int64[pyarrow]", "Sparse[float]")
    ),
    *(
        pd.Series(["b", None, "a"], dtype=kind)
        for kind in (None, object, "string[python]", "string")
    ),
    pd.Series(["b", None, "a"]).convert_dtypes(dtype_backend="pyarrow"),
    pd.Series(["b", None, "a"], dtype=pd.CategoricalDtype(["z", "b", "a"], ordered=True)),
    pd.Series([(1, 2), Decimal("1.10"), dt.date(2020, 1, 1)]),
    pd.Series([dt.datetime(2020, 1, n) for n in (1, 2, 3)], dtype=object),
    pd.Series([pd.Timestamp("2020-01-01 00:00:00.000000001"), pd.NaT, pd.Timestamp(0)]),
    pd.Series(DAYS.as_unit("s").tz_localize("UTC").tz_convert("Europe/Paris")),
    pd.Series(DAYS - DAYS[1]),
    pd.Series(DAYS.to_period("W")),
    pd.cut(pd.Series([1, 5, 9]), 2),
    pd.Series(pd.interval_range(0, 3)),
]
INDEXES = [
    *map(pd.Index, COLUMNS[:10] + COLUMNS[11:]),
    pd.RangeIndex(9, 0, -3, name="n"),
    DAYS,
    pd.date_range("2020-01-01", periods=3, freq="QS-FEB", tz="Asia/Kolkata", name=("a", 1)),
    pd.timedelta_range(0, periods=3, freq="90min"),
    pd.MultiIndex.from_tuples([("a", 1), ("a", None), ("b", 1)], names=["word", None]),
    pd.Index([("a", 1), ("a", 2), ("b", 1)], tupleize_cols=False),
    pd.Index(["a", "a", "b"]),
]


def echo(value):
    return value


def assert_alike(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert (type(ours), repr(ours)) == (type(theirs), repr(theirs))
        if isinstance(theirs, pd.DataFrame):
            pd.testing.assert_frame_equal(ours, theirs, check_exact=True, check_index_type=True)
        elif isinstance(theirs, pd.Series):
            pd.testing.assert_series_equal(ours, theirs, check_exact=True, check_index_type=True)
        for name in "dtype", "shape", "attrs", "unit", "tz", "freq", "names":
            assert getattr(ours, name, None) == getattr(theirs, name, None)


def test_numpys_arrays_scalars_and_types(cassette):
    values = [*ARRAYS, *(item for a in ARRAYS for item in a.flat), *(a.dtype for a in ARRAYS)]
    assert_alike(served(cassette, echo, values), values)


def test_each_kind_of_column_alone_and_in_a_frame(cassette):
    frame = pd.concat(COLUMNS, axis=1)
    frame.attrs["source"] = "crm"
    values = [*COLUMNS, *(column.array for column in COLUMNS), frame, frame[:0], frame[[]]]
    values += [cell for column in COLUMNS for cell in column.array]
    assert_alike(served(cassette, echo, values), values)


def test_each_kind_of_index_on_each_axis(cassette):
    cells = np.arange(9).reshape(3, 3)
    values = [*INDEXES, *(pd.DataFrame(cells, index, index) for index in INDEXES)]
    values += [pd.Series([1, 2, 3], index, name=index[0]) for index in INDEXES]
    assert_alike(served(cassette, echo, values), values)


def test_what_an_analysis_gives(cassette):
    sales = pd.DataFrame({"shop": ["a", "b", "a"], "day": DAYS, "cents": [5, 7, 9]})
    values = [
        sales.describe(),
        sales.dtypes,
        sales.iloc[0],
        sales.cents.sum(),
        sales.shop.value_counts(),
        sales.groupby(["shop", "day"]).agg(["sum", "mean"]),
        sales.pivot_table("cents", "day", "shop"),
        sales.resample("ME", on="day").cents.sum(),
        pd.DataFrame(),
    ]
    assert_alike(served(cassette, lambda: values), values)


def test_a_frame_that_differs_in_one_cell_or_type_is_another_argument(cassette):
    frame = pd.DataFrame({"n": [1, 2]})
    served(cassette, echo, frame)
    for other in frame.replace(2, 3), frame.astype("int32"), frame.set_axis([5, 6]):
        with pytest.raises(CassetteMiss), Sandbox(cassette) as box:
            box.wrap({"tool": echo}, writes=[])["tool"](other)


USERS = pd.DataFrame({"user": ["asha", "bo"], "password": ["hunter2-Xy9", "hunter2-Zq8"]})


@pytest.mark.parametrize(
    "value",
    [
        USERS,
        USERS.password,
        USERS.iloc[0],
        USERS.T,
        USERS.astype("category"),
        USERS.set_index("password"),
        USERS.set_index(["user", "password"]),
        USERS.assign(password=[8675309111, 8675309222]),
        pd.DataFrame({"name": ["DB_HOST", "DB_PASSWORD"], "value": ["db", "hunter2-Xy9"]}),
    ],
)
def test_a_secret_in_a_frame_is_redacted_and_the_frame_still_replays(cassette, value):
    assert served(cassette, lambda: value).shape == value.shape
    assert "hunter2" not in cassette.read_text()
    assert "8675309" not in cassette.read_text()


@pytest.mark.parametrize(
    "value",
    [
        np.ma.array([1]),
        np.longdouble(1),
        pd.DateOffset(months=1),
        pd.offsets.CDay(holidays=["2020-01-01"]),
    ],
)
def test_what_would_come_back_otherwise_is_refused(cassette, value):
    with pytest.raises(CassetteError, match="Codec"):
        served(cassette, lambda: value)

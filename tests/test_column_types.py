"""Every type of column arrives exactly, or is refused by name."""

import datetime as dt
import pickle
import random
import tempfile
from decimal import Decimal
from itertools import chain

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types

import tfos_app as tfos
from tests.feeding import shards_of
from tfos_app.data.feed.partition import Partitioner
from tfos_app.data.objects import Given
from tfos_app.data.selection import Selection
from tfos_app.spark.frames import select_bundled

ALONE = tfos.Cluster(1, launcher=tfos.Local())
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
MICROSECOND = dt.timedelta(microseconds=1)


def whole(bits):
    top = 2 ** (bits - 1)
    return lambda r: r.choice([-top, top - 1, 0, r.randrange(-top, top)])


def same(value):
    return value


def moment(r):
    return r.randrange(-(10**15), 4 * 10**15)


# For each type: how to draw what must arrive, and how to make Spark's value of that.
SCALARS = {
    "tinyint": (whole(8), same),
    "smallint": (whole(16), same),
    "int": (whole(32), same),
    "bigint": (whole(64), same),
    "boolean": (lambda r: r.random() < 0.5, same),
    "float": (lambda r: float(np.float32(r.gauss(0, 1e9))), same),
    "double": (lambda r: r.choice([r.gauss(0, 1), 1e300, 5e-324, float("inf")]), same),
    "decimal(19,0)": (whole(64), Decimal),
    "decimal(12,2)": (lambda r: r.randrange(-(10**11), 10**11) / 100, lambda v: Decimal(str(v))),
    "string": (lambda r: r.choice(["", "Zoë", "a\nb", "\0", "日本語" * 40, "NULL"]), same),
    "binary": (lambda r: r.randbytes(r.randrange(5)) + b"\0" * r.randrange(2), same),
    "date": (lambda r: r.randrange(-20000, 40000), lambda v: EPOCH.date() + dt.timedelta(v)),
    "timestamp": (moment, lambda v: EPOCH + v * MICROSECOND),
    "timestamp_ntz": (moment, lambda v: (EPOCH + v * MICROSECOND).replace(tzinfo=None)),
    "interval day to second": (moment, lambda v: v * MICROSECOND),
}
WRAPPERS = {
    "list": ("array<{}>", "", lambda values: values),
    "field": ("struct<other:int,f:{}>", ".f", lambda value: (7, value)),
    "key": ("map<string,{}>", ".k", lambda value: {"j": None, "k": value}),
}


def drawn(r, scalar, wrappers, fill):
    """Spark's value, and what must arrive. With a `fill`, some values are null."""
    if not wrappers:
        value = SCALARS[scalar][0](r)
        is_null = fill is not None and r.random() < 0.3
        return (None, fill) if is_null else (SCALARS[scalar][1](value), value)
    if fill is not None and r.random() < 0.15:
        return None, [] if "list" in wrappers else fill
    if wrappers[0] == "list":
        items = [drawn(r, scalar, wrappers[1:], fill) for _ in range(r.randrange(4))]
        return [item[0] for item in items], [item[1] for item in items]
    value, expected = drawn(r, scalar, wrappers[1:], fill)
    return WRAPPERS[wrappers[0]][2](value), expected


def random_table(spark, seed, rows=12):
    r, fields, columns, expected, fills = random.Random(seed), [], [], {}, {}
    for scalar in SCALARS:
        for depth in range(4):
            wrappers, kind, column = r.choices([*WRAPPERS], k=depth), scalar, f"c{len(fields)}"
            for wrapper in reversed(wrappers):
                kind = WRAPPERS[wrapper][0].format(kind)
            name = column + "".join(WRAPPERS[wrapper][1] for wrapper in wrappers)
            fill = SCALARS[scalar][0](r) if r.random() < 0.5 else None
            if fill == float("inf"):
                fill = None
            if fill is not None:
                fills[name] = SCALARS[scalar][1](fill)
            pairs = [drawn(r, scalar, wrappers, fill) for _ in range(rows)]
            fields.append(f"{column} {kind}")
            columns.append([pair[0] for pair in pairs])
            expected[name] = [pair[1] for pair in pairs]
    data = spark.sparkContext.parallelize([*zip(*columns, range(rows), strict=True)], 2)
    return spark.createDataFrame(data, ", ".join([*fields, "n int"])), expected, fills


def as_lists(values):
    if isinstance(values, np.ndarray | list):
        return [*map(as_lists, values)]
    return values.item() if isinstance(values, np.generic) else values


@pytest.fixture
def elsewhere(spark):
    """A session in a zone that is neither UTC nor this machine's."""
    spark.conf.set("spark.sql.session.timeZone", "Asia/Kathmandu")
    yield spark
    spark.conf.unset("spark.sql.session.timeZone")


def by_both_routes(frame, folder):
    frame.coalesce(1).write.parquet(str(folder / "parquet"))
    return {"frame": (frame, tfos.Cluster(1)), "parquet": (str(folder / "parquet"), ALONE)}.items()


@pytest.mark.full
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.extra)])
def test_random_tables_arrive_exactly(elsewhere, in_process, tmp_path, seed):
    frame, expected, fill = random_table(elsewhere, seed)

    names = [*expected]

    def build():
        model = keras.Sequential([keras.Input((len(names),)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    for route, (data, cluster) in by_both_routes(frame, tmp_path):

        def note(batch, notes=tmp_path / f"{route}.pkl"):
            if len(batch["n"]) == 12 and not notes.exists():
                notes.write_bytes(pickle.dumps({name: as_lists(batch[name]) for name in names}))
            return {name: np.zeros(len(batch["n"])) for name in [*names, "n"]}

        call = {"x": names, "y": "n", "fill": fill, "preprocess": note, "shuffle": False}
        tfos.fit(build, data, **call, cluster=cluster, run_dir=tmp_path / "runs" / route)
        for name, values in pickle.loads((tmp_path / f"{route}.pkl").read_bytes()).items():
            assert values == expected[name], (
                route,
                frame.schema[name.split(".")[0]].simpleString(),
            )


def test_preprocess_finds_any_key_of_a_map():
    pairs, struct = [("a", 1), ("b.c", 2)], [("a", {"f": 3})]
    columns = {
        "m": pa.array([pairs, []], pa.map_(pa.string(), pa.int8())),
        "deep": pa.array([struct, None], pa.map_(pa.string(), pa.struct({"f": pa.int8()}))),
    }
    columns["s"] = pa.StructArray.from_arrays([columns["m"]], ["m"])
    batch = Given(Selection(everything=True).read(columns))
    for name, first in {"m.a": 1, "m.b.c": 2, "s.m.a": 1, "deep.a.f": 3}.items():
        np.testing.assert_array_equal(batch[name], [first, np.nan])


def rows_from(data, cluster, folder, fill=None):
    def first_batch(ctx):
        return {n: as_lists(v) for n, v in next(ctx.batches(100, shuffle=False)).items()}

    return tfos.run(first_batch, data, cluster=cluster, run_dir=folder, fill=fill).values[
        "worker:0"
    ]


@pytest.mark.full
def test_the_remaining_types_arrive_exactly(elsewhere, in_process, tmp_path):
    vectors = [(Vectors.dense(1, 0, 2),), (Vectors.sparse(3, {1: 9}),)]
    frame = elsewhere.createDataFrame(vectors, types.StructType().add("v", VectorUDT()))
    frame = frame.coalesce(1).selectExpr(
        "v",
        "struct(v) as inside",
        "interval '1-2' year to month as months",
        "cast('ab' as char(2)) as letters",
        "map(3, 1.5d, 4, 2.5d) as pairs",
        "named_struct('b', 1) as a",
        "2 as `a.b`",
    )
    expected = {"months": 14, "letters": "ab", "pairs[keys]": [3, 4], "pairs[values]": [1.5, 2.5]}
    expected = {name: [value] * 2 for name, value in (expected | {"a.b": 2}).items()}
    expected["v"] = expected["inside.v"] = [[1, 0, 2], [0, 9, 0]]
    for route, (data, cluster) in by_both_routes(frame, tmp_path):
        assert rows_from(data, cluster, tmp_path / "runs" / route) == expected, route


@pytest.mark.full
def test_a_wide_table_arrives_exactly(spark, in_process, tmp_path):
    """Its many columns of one type cross as one array."""
    chance, kinds = random.Random(0), [types.LongType(), types.FloatType(), types.ShortType()]
    fields = [types.StructField(f"c{99 - n}", kinds[n % 2]) for n in range(80)]
    fields += [types.StructField(name, kinds[0]) for name in ("a.b", "`x`, y", "${env:HOME}")]
    fields.insert(5, types.StructField("alone", kinds[2]))
    names = [field.name for field in fields]
    expected = {
        field.name: [
            chance.randrange(-999, 999) * {"float": 0.25, "long": 2**52 + 1}.get(kind, 1)
            for kind in [field.dataType.typeName()] * 9
        ]
        for field in fields
    }
    rows = [[*row] for row in zip(*expected.values(), strict=True)]
    fill = {}
    for row, column in ((0, 0), (3, 1), (3, 8), (8, 83)):
        fill[names[column]], rows[row][column] = rows[row][column], None
    frame = spark.createDataFrame(rows, types.StructType(fields))
    found = rows_from(frame, tfos.Cluster(1), tmp_path, fill)
    assert found == expected and len(select_bundled(frame, names)[1]) == 3


@pytest.mark.full
def test_other_types_are_refused_by_name_before_any_node_starts(spark, tmp_path):
    unfit = {
        "whole": "named_struct('a', 1)",
        "pairs": "map('a', 1)",
        "deep": "array(" * 9 + "1" + ")" * 9,
        "months": "array(interval '1' month)",
    }
    if not spark.version.startswith("3."):
        # PySpark 3.5 cannot even list the columns of a frame that has the second.
        unfit |= {"variant": "parse_json('1')", "calendar": "make_interval(1, 2)"}
    frame = spark.range(2).selectExpr("id", *(f"{sql} as {name}" for name, sql in unfit.items()))
    storable = [name for name in unfit if name not in ("calendar", "months")]
    frame.select("id", *storable).write.parquet(str(tmp_path / "rows"))
    for data, names in ((frame, [*unfit]), (str(tmp_path / "rows"), storable)):
        with pytest.raises(tfos.SpecError, match=f"{len(names)} columns") as caught:
            tfos.fit(
                print, data, x=names, y="id", cluster=tfos.Cluster(1), run_dir=tmp_path / "run"
            )
        assert all(f"- column {name!r}" in str(caught.value) for name in names)
        assert not [*tmp_path.glob("run/logs/*")]


LEAVES = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.int16(), st.integers(-300, 300)),
    (pa.float64(), st.floats(allow_nan=False)),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.text(max_size=3)),
    (pa.binary(), st.binary(max_size=3)),
]


@st.composite
def parts_of_a_column(draw):
    kind, values = draw(st.sampled_from(LEAVES))
    nulls = [st.none()] * draw(st.booleans())
    values = st.one_of(values, *nulls)
    for size in draw(st.lists(st.sampled_from([None, None, 1, 2]), max_size=3)):
        lists = st.lists(values, min_size=size or 0, max_size=size or 3)
        kind, values = pa.list_(kind), st.one_of(lists, *nulls)
    return kind, draw(st.lists(st.lists(values, min_size=1, max_size=5), min_size=1, max_size=4))


def with_none_for_nan(value):
    if isinstance(value, list):
        return [*map(with_none_for_nan, value)]
    return None if value != value else value


@given(parts_of_a_column(), st.integers(1, 3))
def test_nulls_and_lists_survive_the_shuffle(column, workers):
    kind, parts = column
    selection, numbers = Selection(("n", "v"), is_lenient=True), iter(range(100))
    pieces = [
        [selection.read({"n": pa.array([next(numbers) for _ in part]), "v": pa.array(part, kind)})]
        for part in parts
    ]
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for shard in shards_of([pieces], Partitioner("train", selection, workers, 0), folder):
            for rows in shard.stored():
                batch = Given(rows.batch(shard.dataset.schema), shard.dataset.schema)
                found |= dict(zip(batch["n"].tolist(), as_lists(batch["v"]), strict=True))
    assert with_none_for_nan([found[n] for n in sorted(found)]) == [*chain(*parts)]


def test_times_in_any_unit_arrive_in_microseconds(in_process, tmp_path):
    columns = {
        unit: pa.array([-86_400 * scale], pa.timestamp(unit, "Asia/Tokyo"))
        for unit, scale in {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}.items()
    }
    pq.write_table(pa.table(columns), tmp_path / "rows")
    found = rows_from(tmp_path / "rows", ALONE, tmp_path / "run")
    assert found == {unit: [-86_400 * 10**6] for unit in columns}

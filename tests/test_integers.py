"""Ids reach the model exactly, or are refused by name."""

import tempfile
from decimal import Decimal

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfos_app as tfos
from tests.feeding import EVERYTHING, listed, shards_of
from tests.models import on_this_machine
from tfos_app.data.arrow_columns import column_of
from tfos_app.data.feed.partition import Partitioner
from tfos_app.data.objects import batches_from_rows

pytestmark = [pytest.mark.usefixtures("forked_nodes"), pytest.mark.no_saved_model]
IDS = range(2**60, 2**60 + 4096)
signed = st.integers(-(2**63), 2**63 - 1) | st.integers(-300, 300)
unsigned = st.integers(0, 2**64 - 1) | st.integers(0, 300) | st.integers(0, 2**31)


def round_trip(partitions, workers=2):
    with tempfile.TemporaryDirectory() as folder:
        pieces = [
            [*batches_from_rows([{"id": n} for n in part], EVERYTHING)] for part in partitions
        ]
        shards = shards_of([pieces], Partitioner("train", EVERYTHING, workers, seed=0), folder)
        return sorted(row["id"] for shard in shards for row in listed(shard, shard.stored()))


@given(
    st.sampled_from([signed, unsigned]).flatmap(
        lambda ids: st.lists(st.lists(ids, min_size=1, max_size=4), min_size=1, max_size=4)
    ),
    st.sampled_from([int, Decimal]),
)
def test_whole_numbers_come_back_exactly(partitions, kind):
    found = round_trip([[*map(kind, part)] for part in partitions])
    assert found == sorted(n for part in partitions for n in part)
    assert {*map(type, found)} == {int}


@pytest.mark.parametrize(
    "partitions",
    [
        [[-1], [2**63]],
        [[Decimal(-1), Decimal(2**63)]],
        [[Decimal(2**64)]],
        [[0.5], [2**60 + 1]],
        [[Decimal(f"{2**60 + 1}.00")]],
    ],
)
def test_what_no_type_holds_is_refused_by_name(partitions):
    with pytest.raises(tfos.SpecError, match=r"column 'id' .* no type of tensor holds exactly"):
        round_trip(partitions)


def test_amounts_with_a_fraction_are_doubles():
    amounts = column_of("price", pa.array([Decimal("1.25"), Decimal("3.00")], pa.decimal128(38, 2)))
    assert (amounts.dtype, amounts.tolist()) == (np.float64, [1.25, 3])


def seen_ids(ctx):
    return [n for batch in ctx.batches(999) for n in batch["id"].tolist()]


@pytest.mark.full
def test_a_decimal_column_of_spark(spark, tmp_path):
    ids = spark.range(IDS.start, IDS.stop).selectExpr("cast(id as decimal(20, 0)) as id")
    seen = tfos.run(seen_ids, ids, cluster=tfos.Cluster(2), run_dir=tmp_path).values
    assert sorted(n for part in seen.values() for n in part) == list(IDS)


def lookup_model(dtype="int64"):
    lookup = keras.layers.IntegerLookup(name="ids", max_tokens=99)
    rows = [keras.layers.Embedding(99, 1), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((1,), dtype=dtype), lookup, *rows])
    model.compile("sgd", "mse")
    return model


@pytest.mark.full
def test_unsigned_ids_small_and_large_stay_apart_in_a_model(tmp_path):
    (folder := tmp_path / "ids").mkdir()
    for n, first in enumerate([300, 2**60, 2**64 - 20]):
        ids = pa.array(range(first, first + 16), pa.uint64())
        pq.write_table(pa.table({"id": ids, "y": np.ones(16)}), folder / f"{n}.parquet")
    call = {"x": "id", "y": "y", "adapt": True, "cluster": on_this_machine()}
    model = tfos.fit(lookup_model, folder, **call, run_dir=tmp_path / "run").load_model()
    assert len(set(model.get_layer("ids").get_vocabulary(include_special_tokens=False))) == 48
    with pytest.raises(tfos.SpecError, match=r"column 'id' .* float32 input .* cannot hold"):
        tfos.fit(lambda: lookup_model("float32"), folder, **call, run_dir=tmp_path / "floats")


@pytest.mark.parametrize(
    ("dtype", "first", "is_refused"),
    [
        ("int32", keras.layers.Identity, True),
        ("float32", lambda: keras.layers.Hashing(9), True),
        ("int64", lambda: keras.layers.Hashing(9), False),
        ("float32", keras.layers.Identity, False),
    ],
)
def test_an_input_too_narrow_for_its_ids_is_refused(tmp_path, dtype, first, is_refused):
    model = keras.Sequential([keras.Input((1,), dtype=dtype), first(), keras.layers.Dense(1)])
    pq.write_table(pa.table({"id": [1, 2**32 + 1], "y": [0, 1]}), tmp_path / "ids")
    call = {"x": "id", "y": "y", "loss": "mae"}
    if is_refused:
        with pytest.raises(tfos.SpecError, match=f"column 'id' .* {dtype} input .* cannot hold"):
            tfos.evaluate(model, tmp_path / "ids", **call)
    else:
        assert tfos.evaluate(model, tmp_path / "ids", **call)["loss"] > 0

"""Seeded property tests of columns, keys, the shuffle, the row cache and the order of batches."""

import hashlib
import math
import platform
import random
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.feeding import EVERYTHING, WatchedCache, listed, shards_of, small_buffers
from tfos_app.data.arrow_columns import column_of
from tfos_app.data.columns import schema_of
from tfos_app.data.feed import blake2b
from tfos_app.data.feed.cache import Pages, RowCache, Staging
from tfos_app.data.feed.keys import permuted, row_keys
from tfos_app.data.feed.order import Lanes, Schedule
from tfos_app.data.feed.packed import Rows, concat, cut
from tfos_app.data.feed.partition import Partitioner
from tfos_app.data.feed.shard import ahead
from tfos_app.data.feed.sorting import Sorter
from tfos_app.data.feed.spool import Spool
from tfos_app.data.folders.splits import Split, plan_splits, read_split
from tfos_app.data.formats.tfrecord import wire
from tfos_app.data.formats.tfrecord.framing import frame_records
from tfos_app.data.objects import batches_from_rows, from_function
from tfos_app.data.selection import Selection
from tfos_app.data.sources import Source
from tfos_app.errors import SpecError, TfosError

# Checkpoints count on it.
ORDER = [[[0, 1, 2, 8], [6, 5, 4, 9], [3, 7]], [[3, 5, 4, 9], [0, 7, 2, 8], [6, 1]]]
KEYS = [2704467396434300763, 5838456381822716500]
rows = st.fixed_dictionaries(
    {
        "number": st.integers(-(2**52), 2**52) | st.integers(0, 255),
        "pair": st.lists(st.floats(allow_nan=False), min_size=2, max_size=2),
        "amount": st.integers(-5, 5) | st.floats(-9, 9),
        "flag": st.booleans(),
        "nothing": st.just([]),
        "text": st.text(max_size=5),
        "blobs": st.lists(st.binary(max_size=4), min_size=2, max_size=2),
    }
)


def batches_of(shards, batch_size, epoch, first=0, in_lockstep=True):
    """The ids in each batch from step `first` on, lane by lane."""
    found = {}
    for shard in shards:
        lanes = shard.held.lanes
        schedule = Schedule(shard.dataset.rows, batch_size, lanes, in_lockstep)
        offsets = schedule.offsets(np.arange(first, schedule.steps + 1))
        start = int(offsets[0])
        ids = [
            row["id"]
            for row in listed(
                shard, shard.shuffled(7, epoch, start=start) if epoch else shard.stored(start)
            )
        ]
        assert len(ids) == offsets[-1] - start
        for step, part in enumerate(np.split(np.array(ids, int), offsets[1:] - start)[:-1]):
            found.setdefault(step, {}).update(
                {n * lanes.workers + lanes.rank: id for n, id in enumerate(part.tolist())}
            )
    return [[batch[lane] for lane in sorted(batch)] for batch in found.values()]


def numbered(sizes):
    """Pieces of those sizes, whose rows are numbered through."""
    pieces = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [[{"id": ids} for ids in np.array_split(piece, 3) if len(ids)] for piece in pieces]


sizes = st.lists(st.integers(0, 90), min_size=1, max_size=5).filter(any)
limits = st.sampled_from([0, 2_000, 20_000, math.inf])
workers = st.integers(1, 4)


@settings(max_examples=25)
@given(st.lists(st.lists(rows, max_size=20), min_size=1, max_size=4), workers, limits)
def test_rows_come_back_whole_and_partitions_do_not_matter(partitions, workers, limit):
    everything = [row for partition in partitions for row in partition]

    def shards(partitions, **options):
        pieces = [[*batches_from_rows(partition, EVERYTHING)] for partition in partitions]
        return shards_of(
            [pieces], Partitioner("train", EVERYTHING, workers, **options), folder, limit
        )

    with small_buffers() as folder:
        *held, evaluator = shards(partitions, copy_to=workers)
        assert listed(evaluator, evaluator.stored()) == everything
        for rank, shard in enumerate(held):
            assert listed(shard, shard.stored()) == everything[rank::workers]
        for one, other in zip(
            shards(partitions, seed=7), shards([everything[::-1]], seed=7), strict=True
        ):
            assert listed(one, one.shuffled(1)) == listed(other, other.shuffled(1))
            assert one.dataset == other.dataset


@settings(max_examples=30)
@given(sizes, st.integers(1, 70), workers, limits, st.integers(0, 2), st.data())
def test_every_row_once_in_the_same_batches_from_any_step(
    sizes, batch_size, workers, limit, early, data
):
    pieces, (whole, rest) = numbered(sizes), divmod(sum(sizes), batch_size)
    waves = [[piece] for piece in pieces[:early]] + [pieces[early:]]
    first = data.draw(st.integers(0, whole))
    with small_buffers() as folder:
        alone = shards_of(waves, Partitioner("train", EVERYTHING, 1, 7, batch_size), folder)
        shards = shards_of(
            waves, Partitioner("train", EVERYTHING, workers, 7, batch_size), folder, limit
        )
        for epoch in range(3):
            batches = batches_of(alone, batch_size, epoch)
            assert [*map(len, batches)] == [batch_size] * whole + [rest] * bool(rest)
            assert sorted(id for batch in batches for id in batch) == [*range(sum(sizes))]
            assert batches_of(shards, batch_size, epoch, first) == batches[first:]
        assert all(shard.dataset == alone[0].dataset for shard in shards)
        assert all(shard.cache.peak <= limit for shard in shards)
        left = [*folder.glob("*/*/rows/*wave*"), *folder.glob("*/staged-*/*wave*")]
        assert not left


@settings(max_examples=20)
@given(sizes, st.integers(1, 70), workers, st.integers(0, 1))
def test_each_asynchronous_batch_has_one_owner(sizes, batch_size, workers, epoch):
    with small_buffers() as folder:
        shards = shards_of([numbered(sizes)], Partitioner("train", EVERYTHING, workers, 7), folder)
        batches = batches_of(shards, batch_size, epoch, in_lockstep=False)
        assert sorted(id for batch in batches for id in batch) == [*range(sum(sizes))]
        assert all(0 < len(batch) <= batch_size for batch in batches)
        steps = np.arange(len(batches))
        owned = [
            Schedule(sum(sizes), batch_size, s.held.lanes, False).fractions(steps) for s in shards
        ]
        assert (np.count_nonzero(owned, 0) == 1).all() and np.sum(owned) == len(batches)
        for shard in shards:
            ids = [row["id"] for row in listed(shard, shard.in_source_order.stored())]
            assert ids == sorted(row["id"] for row in listed(shard, shard.stored()))


@given(st.integers(1, 500), st.integers(1, 70), st.integers(1, 9), st.integers(1, 99))
def test_shared_batches_are_divided_evenly(rows, batch_size, workers, most_rows):
    plans = [
        Schedule(rows, batch_size, Lanes(batch_size, workers, n), True) for n in range(workers)
    ]
    steps = np.arange(plans[0].steps)
    sizes = np.array([plan.offsets(steps + 1) - plan.offsets(steps) for plan in plans])
    assert sizes.sum() == rows and np.ptp(sizes, axis=0).max() <= 1
    np.testing.assert_allclose(sum(plan.fractions(steps) for plan in plans), 1)
    assert [
        n for span in plans[0].spans(0, most_rows, True) for n in range(*span)
    ] == steps.tolist()


@pytest.mark.parametrize(
    "ids", [np.repeat(np.arange(8), 5_000), np.repeat([0, 1], [38_000, 2_000])], ids=["8", "95%"]
)
def test_copies_and_sorted_rows_are_spread_over_workers_and_batches(tmp_path, ids):
    shards = shards_of([[[{"id": ids}]]], Partitioner("train", EVERYTHING, 2, 0, 200), tmp_path)
    assert [shard.rows for shard in shards] == [20_000, 20_000]
    for epoch in (0, 1):
        batches = np.array(batches_of(shards, 200, epoch))
        for share in (batches[:, ::2], batches[:, 1::2]):
            # As far from the mean as random draws are.
            error = np.sqrt(((share.mean(1) - ids.mean()) ** 2).mean())
            assert 0.8 < error / (ids.std() / 10) < 1.2


def test_each_epoch_and_each_seed_has_other_batches(tmp_path):
    def epochs(seed):
        shards = shards_of(
            [numbered([900])], Partitioner("train", EVERYTHING, 2, seed, 10), tmp_path
        )
        return [frozenset(batch) for epoch in range(3) for batch in batches_of(shards, 10, epoch)]

    assert len({*epochs(0), *epochs(1)}) == 2 * 3 * 90


words = st.integers(0, 2**64 - 1) | st.integers(0, 9) | st.integers(2**64 - 9, 2**64 - 1)


@given(st.lists(st.lists(words, min_size=1, max_size=60), max_size=9))
def test_the_sorter_orders_by_key_and_then_by_origin(parts):
    origins, pairs = iter(range(999, 0, -1)), []
    with small_buffers() as folder:
        sorter = Sorter(RowCache(folder, math.inf, Staging("unused", 5)), "rows")
        for keys in parts:
            pairs += (own := [(key, next(origins)) for key in keys])
            sorter.add(Rows.of_words(*np.array(own, np.uint64).T))
        found = [zip(r.keys.tolist(), r.origins.tolist(), strict=True) for r in sorter.sorted()]
    assert [pair for each in found for pair in each] == sorted(pairs)


def test_the_order_never_changes(tmp_path):
    shards = shards_of([numbered([10])], Partitioner("train", EVERYTHING, 2, 0, 4), tmp_path)
    assert [batches_of(shards, 4, epoch) for epoch in (0, 1)] == ORDER


@given(st.integers(1, 3000), st.integers(0, 9))
def test_a_permutation_hits_every_number(count, seed):
    assert sorted(permuted(np.arange(count), count, seed).tolist()) == [*range(count)]


@given(st.lists(st.integers(1, 1 << 27), max_size=300), st.sampled_from([None, 0]))
def test_waves_hold_every_split_once_and_the_early_ones_at_most_half(sizes, seed):
    splits = [Split(f"/part-{n}", size) for n, size in enumerate(sizes)]
    *early, last = Source(Partitioner("train", EVERYTHING, 3, seed), "/", True, splits).waves()
    pieces = [piece for wave in (*early, last) for piece in wave]
    assert (pieces if seed is None else sorted(pieces)) == [*range(len(sizes))]
    assert 2 * sum(split.size for split in last.values()) >= sum(sizes)


def test_early_waves_of_sorted_files_leave_every_label_in_the_rest(tmp_path):
    splits = [Split(f"/part-{n}", 1 << 21) for n in range(200)]
    waves = Source(Partitioner("train", EVERYTHING, 2, 0), "/", True, splits).waves()
    assert [*map(len, waves)] == [16, 32, 152]
    assert {piece // 20 for piece in waves[0]} == set(range(10))
    labelled = [[[{"id": np.full(100, piece // 20)}] for piece in wave] for wave in waves]
    shards = shards_of(labelled, Partitioner("train", EVERYTHING, 2, 0, 100), tmp_path)
    assert 400 < shards[0].dataset.early_rows < 800
    last_half = Counter(np.ravel(batches_of(shards, 100, 0)[100:]).tolist())
    assert len(last_half) == 10 and all(880 < count < 1120 for count in last_half.values())


def test_rows_that_were_counted_and_never_came_are_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(Spool, "add", lambda *_: None)
    with pytest.raises(TfosError, match="lost or repeated"):
        shards_of([numbered([9])], Partitioner("train", EVERYTHING, 2, 0), tmp_path)


def test_the_reader_of_one_large_file_needs_no_more_disk_than_the_others():
    plan = Partitioner("train", EVERYTHING, 4, 0, 8)
    for files, is_uneven in ((1, True), (5, True), (8, False)):
        source = Source(plan, "/", False, [Split(f"/part-{n}", 100) for n in range(files)])
        assert [own.waves[0][2] for own in source.assignments().values()] == [is_uneven] * 4
    batches = [{"id": np.arange(8_000).reshape(10, -1) + n} for n in range(80)]
    with small_buffers() as folder:
        peaks = [shard.cache.peak for shard in shards_of([[batches]], plan, folder)]
    assert max(peaks) < 0.55 * 80 * 8_000 * 2


def test_rows_on_the_store_are_found_by_a_node_with_an_empty_disk(tmp_path):
    with small_buffers() as folder:
        (shard,) = shards_of(
            [numbered([500])], Partitioner("train", EVERYTHING, 1, 0, 5), folder, 9000
        )
        shard.held.pages.stage(shard.cache)
        elsewhere = RowCache(tmp_path, math.inf, shard.cache.staging)
        pages = Pages.staged(elsewhere, shard.dataset.stored_as)
        pages.fetch(elsewhere)
        assert len([*tmp_path.iterdir()]) == len(pages.files) > 3
        found = [pages.read(elsewhere, n) for n in range(len(pages))]
        assert listed(shard, found) == listed(shard, shard.stored())


@given(st.permutations([*"abcdefg"]), st.integers(2, 7), st.lists(st.integers(1, 4), min_size=5))
def test_columns_are_joined_in_the_order_asked_for(names, count, sizes):
    values = np.arange(5)
    batch = {"a": values, "b": values * 300, "c": values / 2, "d": values > 2, "e": values - 9}
    batch |= {"f": np.arange(20).reshape(5, 2, 2), "g": values / 3}
    whole = Rows.of(batch, schema_of(batch), row_keys(batch), values)
    joined = concat([*cut([whole], sizes)]).slice(1).joined(names[:count], "float32")
    expected = np.hstack([batch[name].reshape(5, -1) for name in names[:count]])
    np.testing.assert_array_equal(joined, expected[1:].astype("float32"))


def test_files_that_were_not_opened_at_the_start_are_read_or_refused_later(tmp_path):
    for n in range(80):
        (tmp_path / f"day={n}").mkdir()
        pq.write_table(pa.table({"id": [n] * 3}), tmp_path / f"day={n}/part", row_group_size=2)
    splits = plan_splits(str(tmp_path), 1, lazily=True)
    rows = [row for split in splits for b in read_split(split, None) for row in b.to_pylist()]
    assert Counter((row["id"], row["day"]) for row in rows) == {(n, n): 3 for n in range(80)}
    unopened = [split for split in splits if split.is_unopened]
    assert len(unopened) == 16
    Path(unopened[0].uri).write_bytes(frame_records([b""]))
    with pytest.raises(SpecError, match="is TFRecord, and the files beside it are Parquet"):
        next(read_split(unopened[0], None))


def test_parquet_rows_that_compress_well_are_read_in_small_batches(tmp_path):
    blobs = pa.DictionaryArray.from_arrays([0] * 100, [bytes(2 << 20)])
    pq.write_table(
        pa.table({"blob": blobs}),
        tmp_path / "a.parquet",
        store_schema=False,
        dictionary_pagesize_limit=1 << 30,
    )
    (split,) = plan_splits(str(tmp_path), 1)
    held = [(len(batch), batch.get_total_buffer_size()) for batch in read_split(split, None)]
    assert sum(rows for rows, _ in held) == 100 and max(size for _, size in held) < 20 << 20


@given(
    st.lists(
        st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 255), max_size=9), min_size=1
    )
)
def test_a_long_record_is_decoded_span_by_span(lists):
    values, groups = (
        np.array([n for each in lists for n in each], np.int64),
        np.cumsum([0, *map(len, lists)]),
    )
    data, offsets = wire.buffers_of(wire.encode_varints(values, groups))
    with mock.patch.object(wire, "_DECODED_AT_ONCE", 7):
        decoded = wire.decode_varints(data, offsets)
    assert [each.tolist() for each in decoded] == [values.tolist(), groups.tolist()]


def test_keys_never_change():
    batch = {"image": np.array([[0, 255], [3, 4]]), "name": np.array(["é", ""], object)}
    assert row_keys(batch).tolist() == KEYS
    same = {
        "name": np.array(["é".encode(), b""], object),
        "image": batch["image"].astype("float32"),
    }
    assert row_keys(same).tolist() == KEYS


def test_every_way_to_hash_texts_gives_blake2b():
    chance = random.Random(0)
    sizes = [*range(260), 383, 384, 385, 5000, 0, 0, 0]
    texts = [chance.randbytes(size) for size in chance.choices(sizes, k=900) + sizes]
    expected = [hashlib.blake2b(text, digest_size=8).digest() for text in texts]
    assert blake2b.kernels() or platform.machine() != "x86_64"
    for kernels in ([], *([each] for each in blake2b.kernels())):
        with mock.patch.object(blake2b, "kernels", return_value=kernels):
            for start, end in ((0, len(texts)), (7, 30), (3, 4), (5, 5)):
                found = blake2b.digests(pa.array(texts, pa.large_binary())[start:end])
                assert found.tobytes() == b"".join(expected[start:end])
            empty = blake2b.digests(pa.array([""] * 20, pa.large_string()))
            assert empty.tobytes() == expected[-1] * 20


@given(st.lists(st.text(max_size=4), min_size=2, max_size=40), st.booleans(), st.booleans())
def test_text_that_stays_in_arrow_is_sent_as_the_same_rows(texts, is_record, has_fill):
    values = [*texts, None] if has_fill else texts
    column = pa.array([[value] for value in values] if is_record else values)[1:]
    plan = Partitioner("train", Selection(("t",), fill={"t": "?"} if has_fill else {}), 1, 0)

    def sent(selection):
        batch = selection.read({"t": column}, is_record)
        chunk, summary = plan.split([(batch, np.arange(len(column)))])
        rows = chunk.rows
        return type(batch["t"]), (summary, rows.layout.text, rows.table.to_pydict())

    (kept, one), (converted, other) = sent(plan.reading), sent(plan.selection)
    assert (kept, converted) == (pa.LargeStringArray, np.ndarray) and one == other


def test_a_string_that_is_not_utf8_is_refused_by_name():
    batch = EVERYTHING.read({"city": pa.array([b"Oslo", b"Malm\xf6"]).view(pa.string())})
    assert EVERYTHING.problems(schema_of(batch)) == [
        "column 'city' has a string that is not UTF-8. Cast it to binary, or decode it."
    ]


@pytest.mark.parametrize("count", [1, 3])
def test_items_are_made_only_so_far_ahead_and_an_error_keeps_its_turn(count):
    made, reached = [], threading.Event()

    def items(last):
        for n in range(last):
            made.append(n)
            if n == count:
                reached.set()
            yield n
        raise KeyError(last)

    stream = ahead(items(100), count, joining=True)
    assert next(stream) == 0 and reached.wait(30)
    stream.close()
    assert made == [*range(count + 1)]
    stream = ahead(items(5), count)
    assert [next(stream) for _ in range(5)] == [*range(5)]
    with pytest.raises(KeyError):
        next(stream)


def test_keys_spread_regular_rows_evenly():
    for values in (np.arange(40_000), np.arange(40_000) * 1024.0, np.arange(40_000) + 2**60):
        keys = row_keys({"id": values})
        assert len(set(keys.tolist())) == 40_000
        assert np.ptp(np.bincount((keys % np.uint64(8)).astype(int))) < 400


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=2)
    ),
)


@given(st.lists(anything, min_size=1, max_size=4))
def test_any_values_give_an_array_or_an_error_that_names_the_column(values):
    (batch,) = batches_from_rows([{"mine": value} for value in values], Selection(("mine",)))
    assert all("'mine'" in problem for problem in EVERYTHING.problems(schema_of(batch)))
    assert len(row_keys(batch)) == len(values)


def test_limits_and_mistakes_are_named():
    deep = [1]
    for _ in range(9):
        deep = [deep]
    too_deep = column_of("deep", pa.array(deep))
    assert "'deep' nests arrays deeper than the limit of 8" in too_deep.problem
    with pytest.raises(SpecError, match="Rows, dicts or tuples"):
        list(batches_from_rows([1, 2], EVERYTHING))
    with pytest.raises(SpecError, match=r"no column 'y'; it has \['_1', '_2'\]"):
        list(batches_from_rows([(1, 2)], Selection(("y",))))
    with pytest.raises(SpecError, match="one row for each row: it got 3"):
        from_function("preprocess", {"x": np.zeros(2)}, 3, ["x"])


def test_a_files_room_is_free_only_once_it_is_gone(tmp_path, monkeypatch):
    def slowly(path):
        other.start()
        other.join(0.1)
        unlink(path)

    cache, unlink = WatchedCache(tmp_path, 10, Staging("unused", 5)), Path.unlink
    other = threading.Thread(target=cache.write, args=("new", b"x" * 8))
    cache.write("old", b"x" * 8)
    monkeypatch.setattr(Path, "unlink", slowly)
    cache.remove("old")
    other.join()
    assert cache.holds("new") and cache.peak == 8

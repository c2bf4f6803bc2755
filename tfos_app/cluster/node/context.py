"""The `ctx` that `run` passes to the user's function."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any

import numpy as np

from tfos_app.cluster.node.runtime import TRAINING_DATA, Runtime
from tfos_app.cluster.topology import cluster_spec
from tfos_app.data.columns import Array, Batch, ColumnType
from tfos_app.data.feed.packed import Rows, cut
from tfos_app.data.feed.shard import Shard
from tfos_app.data.objects import Given
from tfos_app.errors import SpecError
from tfos_app.spec import check_count


class Context:
    """One node's view of the run, which `run` passes to its function.

    Attributes:
        role: "chief", "worker", "ps" or "evaluator".
        index: The node's number within its role.
        rank: Its number among the workers, chief included. None on other nodes.
        is_chief: Whether it is the first worker.
        num_workers: The number of workers, chief included.
        cluster_spec: For each role but the evaluator, its nodes' "host:port".
        attempt: 1, plus the number of restarts so far.
        run_dir: The URI of the run folder.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.role = runtime.node.role
        self.index = runtime.node.index
        self.rank = runtime.node.rank
        self.is_chief = runtime.node.is_chief
        self.num_workers = runtime.cluster.worker_count
        self.cluster_spec = cluster_spec(runtime.cluster, runtime.endpoints)
        self.attempt = runtime.attempt
        self.run_dir = runtime.folder.uri

    @property
    def workers_done(self) -> bool:
        """Whether every worker has returned. An evaluator polls this to know when to end."""
        return self._runtime.controller.workers_done.is_set()

    def batches(
        self, batch_size: int, epochs: int = 1, *, shuffle: bool = True, seed: int = 0
    ) -> Iterator[Batch]:
        """Reads this worker's rows, each once in each epoch.

        Args:
            batch_size: The most rows in a batch.
            epochs: The number of passes.
            shuffle: Whether each pass has a new order. Otherwise it has that of the source.
            seed: Fixes the orders.

        Returns:
            An iterator of dicts from a column's name to a NumPy array. Lists of differing lengths
                come as an array of arrays.

        Raises:
            SpecError: The run has no data, or a count is out of range.
        """
        passes = self._passes(batch_size, epochs, shuffle, seed)
        return (batch for rows in passes for batch in self._cut(rows, repeat(batch_size)))

    def dataset(
        self, batch_size: int, epochs: int = 1, *, shuffle: bool = True, seed: int = 0
    ) -> Any:
        """Reads the rows of `batches` in the same number of steps on all workers.

        Args:
            batch_size: The most rows in a batch.
            epochs: The number of passes.
            shuffle: Whether each pass has a new order. Otherwise it has that of the source.
            seed: Fixes the orders.

        Returns:
            A `tf.data.Dataset`. A worker with fewer rows gets smaller batches, which may be empty.
                Lists of differing lengths come as a `RaggedTensor`.

        Raises:
            SpecError: The run has no data, or a count is out of range.
        """
        import tensorflow as tf

        self._passes(batch_size, epochs, shuffle, seed)
        whole = self._shard.dataset
        steps = -(-max(whole.rows_by_worker(self.num_workers)) // batch_size)
        size, longer = divmod(self._shard.rows, max(1, steps))
        filled = steps if size else longer
        signature = {name: _spec(kind) for name, kind in whole.schema.items()}
        empty = {
            name: np.empty((0, *(size or 0 for size in spec.shape[1:])), spec.dtype.as_numpy_dtype)
            for name, spec in signature.items()
        }

        def typed(batch: Batch) -> Batch:
            return {name: _as_specified(batch[name], spec) for name, spec in signature.items()}

        def generate() -> Iterator[Batch]:
            for rows in self._passes(batch_size, epochs, shuffle, seed):
                sizes = (size + (step < longer) for step in range(filled))
                yield from map(typed, chain(self._cut(rows, sizes), repeat(empty, steps - filled)))

        options = tf.data.Options()
        # The rows are already split; a strategy would otherwise drop most of them.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
        counted = dataset.apply(tf.data.experimental.assert_cardinality(steps * epochs))
        return counted.with_options(options)

    def serve(self) -> None:
        """Runs a TensorFlow server for the other nodes, until they are done. Never returns."""
        import tensorflow as tf

        self._server = tf.distribute.Server(self.cluster_spec, self.role, self.index, "grpc")
        self._runtime.controller.serve()

    @property
    def _shard(self) -> Shard:
        if TRAINING_DATA not in self._runtime.shards:
            raise SpecError("this run has no data. Pass data=... to run().")
        return self._runtime.shards[TRAINING_DATA]

    def _passes(
        self, batch_size: int, epochs: int, shuffle: bool, seed: int
    ) -> Iterator[Iterator[Rows]]:
        check_count("batch_size", batch_size, 1)
        check_count("epochs", epochs, 0)
        shard = self._shard
        if not shuffle:
            return (shard.in_source_order.stored() for _ in range(epochs))
        # The rows were stored in a random order, which is the first one of the default seed.
        return (shard.shuffled(seed, n) if seed or n else shard.stored() for n in range(epochs))

    def _cut(self, rows: Iterator[Rows], sizes: Iterable[int]) -> Iterator[Batch]:
        for part in cut(rows, sizes):
            self._runtime.controller.note_progress()
            yield dict(Given(part.batch(self._shard.dataset.schema), self._shard.dataset.schema))


def _spec(kind: ColumnType) -> Any:
    import tensorflow as tf

    dtype = tf.string if kind.is_text else kind.numpy_type
    shape = [None, *(size if size is None else max(size, 0) for size in kind.shape)]
    if None not in kind.shape:
        return tf.TensorSpec(shape, dtype)
    rank = len(kind.shape) - kind.shape[::-1].index(None)
    return tf.RaggedTensorSpec([None] * (rank + 1) + shape[rank + 1 :], dtype, rank)


def _as_specified(values: Array, spec: Any) -> Any:
    import tensorflow as tf

    if isinstance(spec, tf.TensorSpec):
        return np.stack(list(values)) if values.ndim < spec.shape.rank else values
    lengths, items = [], list(values)
    for _ in range(spec.ragged_rank - 1):
        lengths.append([*map(len, items)])
        items = [inner for outer in items for inner in outer]
    none = np.empty((0, *spec.shape[spec.ragged_rank + 1 :]), spec.dtype.as_numpy_dtype)
    flat = tf.constant(np.concatenate([none, *filter(len, items)]), spec.dtype)
    nested = [np.array(each, np.int64) for each in (*lengths, [*map(len, items)])]
    return tf.RaggedTensor.from_nested_row_lengths(flat, nested, validate=False)


def call_with_context(function: Callable[[Context], Any], runtime: Runtime) -> Any:
    return function(Context(runtime))

"""Who runs, what is shown of each, and which ratios have targets."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.trial import COPIES, Outcome

MIB = 2**20


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    entry: str  # module:function, under benchmarks.contenders
    epochs: int = 1  # for some seconds of steady state; `fit` tries XLA only from eight on
    peer: bool = False  # runs in the peers' environment
    needs: tuple[str, ...] = ()  # entries that write its input, run once and untimed
    network: str = "dense"
    rival: bool = False  # runs in the environment of PyTorch and JAX


@dataclass(frozen=True)
class Figure:
    title: str
    of: Callable[[Outcome], float | None]
    decimals: int = 0


@dataclass(frozen=True)
class Ratio:
    """One contender's median figure over another's."""

    figure: Figure
    of: str
    over: str
    at_least: float | None = None
    at_most: float | None = None
    title: str = ""  # for the plot


@dataclass(frozen=True)
class Suite:
    contenders: tuple[Contender, ...]
    figures: tuple[Figure, ...]  # the table gives the spread of a contender's first
    ratios: tuple[Ratio, ...]
    watch_memory: bool = False


def rate(work: str) -> Figure:
    return Figure(f"{work} rows/s", lambda outcome: outcome.rates.get(work))


ROWS = Figure("rows/s", lambda outcome: outcome.rows_per_s)
UPDATES = Figure("updates/s", lambda outcome: outcome.updates_per_s)
ROW_TIME = Figure(
    "µs/row", lambda outcome: outcome.rows_per_s and 1e6 / outcome.rows_per_s, decimals=2
)
EPOCH_TIME = Figure("last epoch (s)", lambda outcome: outcome.last_epoch_s, decimals=2)
CALL_TIME = Figure("whole call (s)", lambda outcome: outcome.call_s, decimals=1)
FIRST_PASS = rate("first pass")
NODE_MEMORY = Figure("node peak (MiB)", lambda outcome: outcome.peak_bytes["node"] / MIB)
AGENT_MEMORY = Figure("agent peak (MiB)", lambda outcome: outcome.peak_bytes["agent"] / MIB)
WORKER_MEMORY = Figure(
    "both (MiB)", lambda outcome: (outcome.peak_bytes["node"] + outcome.peak_bytes["agent"]) / MIB
)
AUC = Figure("AUC", lambda outcome: outcome.auc, decimals=4)


def peak_of(part: str, title: str) -> Figure:
    """With no nodes, that of the one process."""
    return Figure(
        f"{title} peak (MiB)",
        lambda outcome: outcome.peak_bytes.get(part, outcome.peak_bytes["largest"]) / MIB,
    )


RECORDS = ("ours:write_records",)
ENLARGED_RECORDS = (*RECORDS, "ours:write_enlarged_records")


def peer(name: str, label: str, entry: str, epochs: int) -> Contender:
    return Contender(name, label, entry, epochs, peer=True)


def rival(name: str, label: str, entry: str, epochs: int, network: str = "dense") -> Contender:
    return Contender(name, label, entry, epochs, network=network, rival=True)


def ours(name: str, label: str, entry: str, epochs: int, network: str = "dense") -> Contender:
    return Contender(name, f"tfos-app, {label}", f"ours:{entry}", epochs, False, RECORDS, network)


FEED, MIRRORED, CONV = "tensorflowonspark_feed", "tf_keras_mirrored", "convolutional"
ATTENDS, ONE_PROCESS = "transformer", "keras_one_process:measure"
JOB_EPOCHS = 6

# Each of ours runs next to its peers.
PEERS = Suite(
    contenders=(
        ours("job", "spark-submit", "submitted", JOB_EPOCHS),
        peer("tensorflowonspark", "tensorflowonspark, Spark feed", f"{FEED}:submitted", JOB_EPOCHS),
        peer("packed", "tensorflowonspark, fed ready-made batches", f"{FEED}:packed", 2),
        peer("tf-keras", "tf_keras, MultiWorkerMirroredStrategy", f"{MIRRORED}:measure", 3),
        rival("ddp", "PyTorch DDP, TorchDistributor", "torch_ddp:distributor", 9),
        rival("jax", "one Keras 3 process on JAX", "keras_on_jax:measure", 16),
        ours("sync", "synchronous", "synchronous", 61),
        Contender("keras", "one Keras 3 process", ONE_PROCESS, epochs=31),
        Contender("limit", "two processes, no exchange", "no_exchange:measure", epochs=31),
        peer("tf-keras-hosts", "tf_keras, two hosts", f"{MIRRORED}:across_hosts", 3),
        ours("hosts", "two hosts", "across_hosts", 16),
        rival("ddp-hosts", "PyTorch DDP, two hosts", "torch_ddp:across_hosts", 9),
        ours("wide", "two hosts, 25 million weights", "across_hosts", 3, "wide"),
        rival("ddp-wide", "PyTorch DDP, 25 million weights", "torch_ddp:across_hosts", 3, "wide"),
        peer("tf-keras-ps", "tf_keras, ParameterServerStrategy", "tf_keras_ps:measure", 3),
        ours("async", "asynchronous", "asynchronous", 61),
        Contender("limit-conv", f"no exchange, {CONV}", "no_exchange:measure", 4, network=CONV),
        ours("conv", CONV, "synchronous", 7, CONV),
        Contender("keras-conv", f"one Keras 3 process, {CONV}", ONE_PROCESS, 4, network=CONV),
        Contender(
            "limit-transformer",
            f"no exchange, {ATTENDS}",
            "no_exchange:measure",
            16,
            network=ATTENDS,
        ),
        ours("transformer", ATTENDS, "synchronous", 16, ATTENDS),
        Contender(
            "keras-transformer", f"one Keras 3 process, {ATTENDS}", ONE_PROCESS, 6, network=ATTENDS
        ),
    ),
    figures=(ROWS, UPDATES, CALL_TIME),
    ratios=(
        Ratio(ROWS, "sync", "jax", 1.3, title="Synchronous / Keras 3 on JAX"),
        Ratio(ROWS, "sync", "ddp", 3.5, title="Synchronous / PyTorch DDP"),
        Ratio(ROWS, "hosts", "ddp-hosts", 1.5, title="Two hosts / PyTorch DDP"),
        Ratio(ROWS, "wide", "ddp-wide", 1.0, title="25 million weights / PyTorch DDP"),
        Ratio(ROWS, "transformer", "limit-transformer", 0.9, title="Transformer / no exchange"),
        Ratio(ROWS, "sync", "tensorflowonspark", 40, title="Synchronous / tensorflowonspark"),
        Ratio(ROWS, "sync", "packed"),
        Ratio(ROWS, "sync", "tf-keras", 6, title="Synchronous / tf_keras"),
        Ratio(ROWS, "sync", "keras", 1.4, title="Synchronous / one Keras 3 process"),
        Ratio(ROWS, "sync", "limit", 0.65, title="Synchronous / no exchange"),
        Ratio(ROWS, "hosts", "tf-keras-hosts", 2, title="Two hosts / tf_keras"),
        Ratio(UPDATES, "async", "tf-keras-ps", 7, title="Asynchronous / tf_keras"),
        Ratio(ROWS, "conv", "limit-conv", 0.9, title="Convolutional / no exchange"),
        Ratio(ROWS, "conv", "keras-conv", title="Convolutional / one Keras 3 process"),
        Ratio(ROWS, "transformer", "keras-transformer", title="Transformer / one Keras 3 process"),
        Ratio(CALL_TIME, "tensorflowonspark", "job", 3, title="Whole job / tensorflowonspark"),
    ),
)

JPEG = ("jpeg:write_files",)
FEEDING = Suite(
    contenders=(
        Contender("cached", f"{CONV}, cached", "large_data:cached", 5, False, RECORDS, CONV),
        Contender(
            "streamed",
            f"{CONV}, ten times the cache",
            "large_data:streamed",
            5,
            False,
            RECORDS,
            CONV,
        ),
        # As many steps in all, so that both are long enough for XLA to be tried first.
        Contender("few-files", "200 files, to the first step", "large_data:few_files", COPIES),
        Contender("many-files", "2,000 files, to the first step", "large_data:many_files"),
        Contender("array", "an array of 1,000, files", "large_data:array_files", 5),
        Contender("columns", "1,000 columns, files", "large_data:column_files", 5),
        Contender("array-frame", "an array of 1,000, DataFrame", "large_data:array_frame", 5),
        Contender("columns-frame", "1,000 columns, DataFrame", "large_data:column_frame", 5),
        Contender("few-partitions", "2 partitions", "large_data:few_partitions", 2),
        Contender("many-partitions", "2,000 partitions", "large_data:many_partitions", 2),
        Contender("tf-data", "JPEG files, tf.data", "jpeg:tf_data", 6, needs=JPEG),
        Contender("jpeg", "JPEG files, tfos-app", "jpeg:ours", 6, needs=JPEG),
        peer("their-feed", "tensorflowonspark's feed alone", f"{FEED}:feed_alone", 1),
        Contender("feed", "tfos-app's feed alone", "first_pass:ours"),
        Contender("shuffle", "Spark's shuffle alone", "first_pass:shuffle_alone"),
    ),
    figures=(ROWS, CALL_TIME, FIRST_PASS),
    ratios=(
        Ratio(ROWS, "streamed", "cached", 0.85, title="Streamed / cached"),
        Ratio(CALL_TIME, "many-files", "few-files", at_most=1.2, title="Ten times the files"),
        Ratio(CALL_TIME, "columns", "array", at_most=1.5, title="Columns / array, files"),
        Ratio(CALL_TIME, "columns-frame", "array-frame", at_most=1.5, title="Columns / array"),
        Ratio(ROWS, "columns", "array"),
        Ratio(CALL_TIME, "many-partitions", "few-partitions"),
        Ratio(ROWS, "jpeg", "tf-data", 0.9, title="JPEG / tf.data"),
        Ratio(FIRST_PASS, "feed", "their-feed", 15, title="First pass / tensorflowonspark"),
        Ratio(FIRST_PASS, "shuffle", "their-feed"),
        Ratio(FIRST_PASS, "feed", "shuffle"),
    ),
)

# The first three time the same number of rows.
SCALE = Suite(
    contenders=(
        Contender(
            "mnist", "MNIST, DataFrame", "ours:synchronous", epochs=1 + 3 * COPIES, needs=RECORDS
        ),
        Contender(
            "enlarged",
            f"{COPIES} times MNIST, DataFrame",
            "ours:enlarged",
            epochs=1 + 3,
            needs=ENLARGED_RECORDS,
        ),
        Contender("files", "MNIST, URI", "ours:from_files", epochs=1 + 3 * COPIES, needs=RECORDS),
        Contender("few-rows", "2 million small rows", "large_data:few_rows", 3),
        Contender("many-rows", "20 million small rows", "large_data:many_rows", 3),
    ),
    figures=(ROWS, ROW_TIME, CALL_TIME, NODE_MEMORY, AGENT_MEMORY, WORKER_MEMORY),
    ratios=(
        Ratio(ROW_TIME, "enlarged", "mnist", at_most=1.2),
        Ratio(WORKER_MEMORY, "enlarged", "mnist", at_most=1.1),
        Ratio(WORKER_MEMORY, "many-rows", "few-rows", at_most=1.1),
        Ratio(CALL_TIME, "files", "mnist"),
        Ratio(ROWS, "files", "mnist"),
    ),
    watch_memory=True,
)

WRITE, READ, PREDICT = map(rate, ("write", "read", "predict"))
MODEL = ("predictions:save_model",)

DATA = Suite(
    contenders=(
        Contender("dfutil", "tensorflowonspark's dfutil", "tfrecord_files:dfutil", peer=True),
        Contender("tfrecords", "tfos-app, TFRecords", "tfrecord_files:ours"),
        Contender("udf", "predict_batch_udf", "predictions:sparks_own", needs=MODEL),
        Contender("predict", "tfos-app, predict", "predictions:ours", needs=MODEL),
    ),
    figures=(WRITE, READ, PREDICT),
    ratios=(
        Ratio(WRITE, "tfrecords", "dfutil", at_least=10),
        Ratio(READ, "tfrecords", "dfutil", at_least=10),
        Ratio(PREDICT, "predict", "udf", at_least=1.5),
    ),
)

TABLES = Suite(
    contenders=(
        rival("fbgemm", "FBGEMM, one process", "fbgemm:measure", 3),
        Contender("stock", "tfos-app, stock layers", "click_model:ours", 3),
        Contender("keras", "one plain Keras process", "click_model:one_process", 3),
        Contender("async", "tfos-app, two ps", "click_model:asynchronous", 3),
        Contender("dynamic", "tfos-app, DynamicEmbedding", "click_model:dynamic", 3),
        Contender("tenfold", "tfos-app, ten times the rows", "click_model:tenfold", 3),
        Contender("lazy", "tfos-app, LazyAdam", "click_model:lazy", 3),
        Contender("lazy-tenfold", "tfos-app, LazyAdam, ten times", "click_model:lazy_tenfold", 3),
    ),
    figures=(ROWS, EPOCH_TIME, AUC),
    ratios=(
        Ratio(ROWS, "stock", "fbgemm", 1.0, title="Stock layers / FBGEMM"),
        Ratio(ROWS, "stock", "keras", 10, title="Stock layers / one Keras process"),
        Ratio(ROWS, "async", "fbgemm", 0.5, title="Two ps / FBGEMM"),
        Ratio(ROWS, "dynamic", "stock", 0.7, title="Dynamic / stock"),
        # The last epoch is past the one full checkpoint, which the rates include.
        Ratio(EPOCH_TIME, "tenfold", "stock", at_most=1.2, title="Ten times the rows"),
        Ratio(EPOCH_TIME, "lazy-tenfold", "lazy", at_most=1.2, title="The same with LazyAdam"),
        Ratio(ROWS, "tenfold", "stock"),
        Ratio(ROWS, "lazy-tenfold", "lazy"),
    ),
)

A_WORKER, A_SERVER = peak_of("node", "worker"), peak_of("ps", "ps")
MEMORY = Suite(
    contenders=(
        Contender("keras", "30 million weights, one Keras process", "large_models:one_process", 2),
        Contender("dense", "30 million weights, one ps", "large_models:dense", 2),
        Contender("table", "4 GB of table and slots, four ps", "large_models:table", 2),
    ),
    figures=(A_WORKER, A_SERVER),
    ratios=(
        Ratio(A_WORKER, "dense", "keras", at_most=1.0, title="A worker / one Keras process"),
        Ratio(A_SERVER, "dense", "keras", at_most=1.0, title="The ps / one Keras process"),
    ),
    watch_memory=True,
)

SESSIONS = Suite(
    contenders=(
        Contender("import", "python -c 'import keras'", "sessions:importing"),
        Contender("later", "a later fit of 500 rows", "sessions:later_fit"),
        Contender("classic", "MNIST, classic", "sessions:classic", JOB_EPOCHS, needs=RECORDS),
        Contender("connect", "MNIST, Spark Connect", "sessions:connect", JOB_EPOCHS, needs=RECORDS),
        Contender("steady", "elastic, undisturbed", "sessions:undisturbed", 9999, needs=RECORDS),
        Contender(
            "killed", "elastic, a kill each minute", "sessions:disturbed", 9999, needs=RECORDS
        ),
    ),
    figures=(CALL_TIME, ROWS),
    ratios=(
        Ratio(CALL_TIME, "later", "import", at_most=0.6, title="A later fit / importing Keras"),
        Ratio(CALL_TIME, "connect", "classic", at_most=1.2, title="Connect / classic"),
        Ratio(ROWS, "killed", "steady", 0.9, title="A kill each minute / undisturbed"),
    ),
)

LARGE, SMALL = rate("large"), rate("small")
STORES = Suite(
    contenders=(
        Contender("bytes", "the storage layer, bytes alone", "record_reads:plain_bytes"),
        Contender("records", "the storage layer, records", "record_reads:records"),
        Contender("dataset", "TFRecordDataset", "record_reads:dataset"),
        Contender("disk", "TFRecordDataset, local files", "record_reads:dataset_on_disk"),
    ),
    figures=(LARGE, SMALL),
    ratios=tuple(
        Ratio(size, "dataset", peer, 0.8)
        for size in (LARGE, SMALL)
        for peer in ("bytes", "records")
    ),
)

SUITES = {
    "peers": PEERS,
    "data": DATA,
    "feed": FEEDING,
    "scale": SCALE,
    "tables": TABLES,
    "memory": MEMORY,
    "sessions": SESSIONS,
    "stores": STORES,
}

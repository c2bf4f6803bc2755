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
    epochs: int  # enough for a few seconds of steady state
    peer: bool = False  # runs in the peers' environment
    needs: tuple[str, ...] = ()  # entries that write its input, run once and untimed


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
ROW_TIME = Figure("µs/row", lambda outcome: 1e6 / outcome.rows_per_s, decimals=2)
CALL_TIME = Figure("whole call (s)", lambda outcome: outcome.call_s, decimals=1)
NODE_MEMORY = Figure("node peak (MiB)", lambda outcome: outcome.peak_bytes["node"] / MIB)
AGENT_MEMORY = Figure("agent peak (MiB)", lambda outcome: outcome.peak_bytes["agent"] / MIB)

RECORDS = ("ours:write_records",)
ENLARGED_RECORDS = (*RECORDS, "ours:write_enlarged_records")

PEERS = Suite(
    contenders=(
        Contender(
            "tensorflowonspark",
            "tensorflowonspark, Spark feed",
            "tensorflowonspark_feed:row_by_row",
            epochs=2,
            peer=True,
        ),
        Contender(
            "tensorflowonspark-packed",
            "tensorflowonspark, Spark feed of ready-made batches",
            "tensorflowonspark_feed:packed",
            epochs=3,
            peer=True,
        ),
        Contender(
            "tf-keras",
            "tuned tf_keras, MultiWorkerMirroredStrategy",
            "tf_keras_mirrored:measure",
            epochs=4,
            peer=True,
        ),
        Contender("keras", "one Keras 3 process", "keras_one_process:measure", epochs=31),
        Contender("sync", "tfos-app, synchronous", "ours:synchronous", epochs=61, needs=RECORDS),
        Contender(
            "tf-keras-ps",
            "tf_keras, ParameterServerStrategy",
            "tf_keras_ps:measure",
            epochs=3,
            peer=True,
        ),
        Contender("async", "tfos-app, asynchronous", "ours:asynchronous", epochs=21, needs=RECORDS),
    ),
    figures=(ROWS, UPDATES),
    ratios=(
        Ratio(ROWS, "sync", "tensorflowonspark", at_least=25),
        Ratio(ROWS, "sync", "tensorflowonspark-packed"),
        Ratio(ROWS, "sync", "tf-keras", at_least=4),
        Ratio(ROWS, "sync", "keras", at_least=0.8),
        Ratio(UPDATES, "async", "tf-keras-ps", at_least=4),
    ),
)

# All three time the same number of rows.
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
    ),
    figures=(ROWS, ROW_TIME, CALL_TIME, NODE_MEMORY, AGENT_MEMORY),
    ratios=(
        Ratio(ROW_TIME, "enlarged", "mnist", at_most=1.2),
        Ratio(NODE_MEMORY, "enlarged", "mnist", at_most=1.2),
        Ratio(AGENT_MEMORY, "enlarged", "mnist", at_most=1.2),
        Ratio(CALL_TIME, "files", "mnist"),
        Ratio(ROWS, "files", "mnist"),
    ),
    watch_memory=True,
)

WRITE, READ, PREDICT = map(rate, ("write", "read", "predict"))
MODEL = ("predictions:save_model",)

# An "epoch" here is a timed pass, of which a run gives the median.
DATA = Suite(
    contenders=(
        Contender("dfutil", "tensorflowonspark's dfutil", "tfrecord_files:dfutil", 1, peer=True),
        Contender("tfrecords", "tfos-app, TFRecords", "tfrecord_files:ours", epochs=3),
        Contender("udf", "predict_batch_udf", "predictions:sparks_own", epochs=3, needs=MODEL),
        Contender("predict", "tfos-app, predict", "predictions:ours", epochs=3, needs=MODEL),
    ),
    figures=(WRITE, READ, PREDICT),
    ratios=(
        Ratio(WRITE, "tfrecords", "dfutil", at_least=10),
        Ratio(READ, "tfrecords", "dfutil", at_least=10),
        Ratio(PREDICT, "predict", "udf", at_least=1.5),
    ),
)

SUITES = {"peers": PEERS, "data": DATA, "scale": SCALE}

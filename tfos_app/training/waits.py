"""Where this worker's time goes. A process is one worker, so the stopwatches are global."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Effort:
    """What one worker did in a round."""

    rows: int
    seconds: float
    """Until it came to the meeting, where it waited for the slowest."""
    data_s: float
    peers_s: float


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._in_graph: Any = None

    def take(self) -> float:
        """The seconds since the last call."""
        seconds, self.seconds = self.seconds, 0.0
        if self._in_graph is not None:
            seconds += float(self._in_graph.numpy())
            self._in_graph.assign(0.0)
        return seconds

    def start_after(self, inputs: list[Any]) -> Any:
        """In a graph: the moment at which `inputs` are ready, for `stop_after`."""
        with tf.device("CPU:0"), tf.control_dependencies(inputs):
            return tf.timestamp()

    def stop_after(self, outputs: list[Any], began: Any) -> None:
        if self._in_graph is None:
            with tf.init_scope(), tf.device("CPU:0"):
                self._in_graph = tf.Variable(0.0, dtype=tf.float64, trainable=False)
        with tf.device("CPU:0"), tf.control_dependencies(outputs):
            self._in_graph.assign_add(tf.timestamp() - began, read_value=False)


FOR_DATA = Stopwatch()
FOR_PEERS = Stopwatch()


def restart() -> None:
    """Forgets the waits of the set-up and of trial steps."""
    FOR_DATA.take()
    FOR_PEERS.take()


def effort(rows: int, seconds: float) -> Effort:
    return Effort(rows, seconds, FOR_DATA.take(), FOR_PEERS.take())

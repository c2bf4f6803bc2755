"""What `fit` returns, and how a notebook shows it."""

import html
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tfos_app.errors import SpecError
from tfos_app.models.saving.stored import read_model_file
from tfos_app.runs.earlier import find_run
from tfos_app.runs.folder import RunFolder
from tfos_app.spark.session import for_spark, locate
from tfos_app.spec import Timeouts

if TYPE_CHECKING:
    from matplotlib.figure import Figure
# A long table keeps this many rows at each end.
_END_ROWS = 10
_LONGEST_LIST = 10


@dataclass(frozen=True)
class FitResult:
    """What `fit` returns.

    Attributes:
        history: As Keras's: each metric's value in each epoch, over all workers.
        model_path: The URI of the trained `.keras` file.
        run_dir: The URI of the run folder.
        attempts: How many times this call started the cluster.
        evaluations: The evaluator's scores, by checkpoint.
    """

    history: dict[str, list[Any]]
    model_path: str
    run_dir: str
    attempts: int
    evaluations: dict[str, dict[str, Any]]
    _custom_objects: bytes = field(repr=False)
    _identity: str = field(default="", repr=False)

    def load_model(self) -> Any:
        """Loads the trained model, with Keras's safe mode off.

        Returns:
            A Keras model, or a `TableModel` if it prepares its columns. Its custom layers
                and losses need no registering.
        """
        from tfos_app.models.saving.loading import PackedModel
        from tfos_app.models.table_model import loaded

        objects = pickle.loads(self._custom_objects)
        file = read_model_file(self._folder().model)
        return loaded(PackedModel.from_file(file, objects, trusted=True))

    def _folder(self) -> RunFolder:
        """The session that trained it may have stopped, and a later call may have set it aside."""
        folder = RunFolder(locate(for_spark(self.run_dir)), Timeouts.storage_s)
        return find_run(folder, self._identity)

    def plot(self, *metrics: str) -> "Figure":
        """Draws the history by epoch.

        Args:
            *metrics: The metrics to draw; by default all.

        Returns:
            A Matplotlib figure, with a panel for each metric.

        Raises:
            SpecError: Matplotlib is not installed, or the history has no such metric.
        """
        try:
            from tfos_app.api.plot import draw
        except ModuleNotFoundError as error:
            raise SpecError(f"plot() needs Matplotlib ({error}): pip install matplotlib") from None
        return draw(self.history, metrics)

    def _repr_html_(self) -> str:
        facts = {"Model": self.model_path, "Run folder": self.run_dir, "Attempts": self.attempts}
        return (
            _facts_table(facts)
            + _scores_table("epoch", _by_epoch(self.history))
            + _scores_table("checkpoint", self.evaluations)
        )


def _facts_table(facts: Mapping[str, object]) -> str:
    return f"<table>{''.join(_row(name, [value]) for name, value in facts.items())}</table>"


def _scores_table(heading: str, scores: Mapping[str, Mapping[str, Any]]) -> str:
    """A row for each key of `scores`, and a column for each metric."""
    if not scores:
        return ""
    names = list(dict.fromkeys(name for row in scores.values() for name in row))
    rows = [_row(label, (row.get(name, "") for name in names)) for label, row in scores.items()]
    if len(rows) > 2 * _END_ROWS + 1:
        rows[_END_ROWS:-_END_ROWS] = [_row("...", ["..."] * len(names))]
    head = "".join(f"<th>{_text(name)}</th>" for name in [heading, *names])
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _by_epoch(history: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    epochs: dict[str, dict[str, Any]] = {}
    for name, values in history.items():
        for epoch, value in enumerate(values, 1):
            epochs.setdefault(str(epoch), {})[name] = value
    return epochs


def _row(label: str, values: Iterable[object]) -> str:
    cells = "".join(f"<td>{_text(value)}</td>" for value in values)
    return f"<tr><th>{_text(label)}</th>{cells}</tr>"


def _text(value: object) -> str:
    # Jupyter would typeset what lies between two dollar signs in one piece of text.
    return html.escape(_plain(value)).replace("$", "<span>$</span>")


def _plain(value: object) -> str:
    if isinstance(value, list):
        more = ["..."] if len(value) > _LONGEST_LIST else []
        return f"[{', '.join([*map(_plain, value[:_LONGEST_LIST]), *more])}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)

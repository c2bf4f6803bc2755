"""What `load_model` gives for a model that has `preprocess`, `fill` or unmasked lists."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfos_app.data.columns import refuse, rows_in, schema_of
from tfos_app.data.tables import read_table
from tfos_app.errors import SpecError
from tfos_app.models.columns import Columns
from tfos_app.models.outputs import in_row_order
from tfos_app.models.saving.loading import PackedModel
from tfos_app.models.scoring import Request

# Keras's ways to run a model, or to write it out without its `preprocess`.
_BYPASSES = ("call", "evaluate", "export", "fit", "predict_", "stateless_call", "test_", "train_")


class TableModel:
    """A Keras model with the `fill`, `preprocess` and padding that it was trained with.

    It takes raw columns by name. Attributes that do not run the model, such as `weights`,
    `get_layer` and `summary`, are those of the Keras model.

    Attributes:
        model: The Keras model alone. It takes what `preprocess` returns.
    """

    def __init__(self, model: Any, packed: PackedModel) -> None:
        self.model, self._packed_as_loaded = model, packed

    def predict(
        self,
        columns: Any,
        batch_size: int | None = None,
        verbose: object = None,
        *,
        x: Columns | None = None,
    ) -> Any:
        """Scores raw rows in this process.

        Args:
            columns: A pandas DataFrame, an Arrow table, or a dict of arrays or lists.
            batch_size: Rows in one call of the model; by default 1,024, or fewer if they are large.
            verbose: Ignored.
            x: As for `tfos.predict`.

        Returns:
            The model's outputs, as NumPy arrays.

        Raises:
            SpecError: A column is missing or unfit, or has a null that nothing fills.
        """
        if not (isinstance(columns, Mapping) or hasattr(columns, "columns")):
            raise SpecError(
                f"this model fills, preprocesses or pads its columns, so it takes them by name; "
                f"got a {type(columns).__name__}. For inputs that are ready, call its .model."
            )
        scorer = Request(x, batch_size=batch_size).scorer(self._packed_as_loaded)
        batch = read_table(columns, scorer.selection)
        refuse(scorer.problems(schema_of(batch)))
        pieces = list(scorer.predict(batch, self.model))
        if not pieces or sum(len(rows) for rows, _ in pieces) < rows_in(batch):
            raise SpecError("there are no rows, or preprocess leaves a null in some. Drop those.")
        return in_row_order(pieces, rows_in(batch))

    def __call__(self, columns: Any) -> Any:
        return self.predict(columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.keras` file that keeps the columns, `fill` and `preprocess`.

        Args:
            path: On the local disk.
        """
        if sys._getframe(1).f_globals.get("__name__", "").startswith("mlflow."):
            raise SpecError(
                "MLflow's own flavours would load this model without its preprocess, fill or "
                "padding, and give wrong answers. Use tfos.mlflow.log_model."
            )
        Path(path).write_bytes(PackedModel.of(self.model).file)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return _refusing(name) if name.startswith(_BYPASSES) else getattr(self.model, name)


def _refusing(method: str) -> Callable[..., None]:
    def refuse_call(*_: Any, **__: Any) -> None:
        raise SpecError(
            f"Keras's {method} would skip this model's preprocess, fill or padding. Use predict, "
            f"tfos.evaluate or tfos.fit, or call .model.{method} with inputs that are ready."
        )

    return refuse_call


def loaded(packed: PackedModel) -> Any:
    """A SavedModel has all of that in its graph."""
    model = packed.load()
    is_bare = packed.is_saved_model or not (packed.inputs.changes_columns or packed.inputs.pad_to)
    return model if is_bare else TableModel(model, packed)

"""What `fit` returns."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from tfos_app.runs.model_file import read_model_file


@dataclass(frozen=True)
class FitResult:
    history: dict[str, list[Any]]
    """As Keras's: each metric's value in each epoch, over all workers."""
    model_path: str
    run_dir: str
    attempts: int
    evaluations: dict[str, dict[str, Any]]
    """The evaluator's scores, by checkpoint."""
    _custom_objects: bytes = field(repr=False)

    def load_model(self) -> Any:
        """The trained Keras model. Its custom layers and losses need no registering."""
        from tfos_app.training.scoring import PackedModel

        objects = pickle.loads(self._custom_objects)
        return PackedModel(read_model_file(self.model_path), objects, trusted=True).load()

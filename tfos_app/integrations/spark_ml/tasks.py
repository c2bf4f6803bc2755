"""A model's output as the columns that Spark ML's evaluators read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_app.errors import SpecError
from tfos_app.models.outputs import declared_outputs


@dataclass(frozen=True)
class Meaning:
    task: str
    from_logits: bool
    is_guessed: bool = False
    """Whether the loss asks for logits, and the model only seems to give probabilities."""

    @classmethod
    def of(cls, model: Any, task: str) -> "Meaning":
        loss = _only(getattr(model, "loss", None))
        from_logits = hasattr(loss, "get_config") and bool(loss.get_config().get("from_logits"))
        # Keras then takes the logits from before the activation, and only warns.
        is_guessed = from_logits and _ends_in_probabilities(model)
        task = _task_of(model, loss) if task == "auto" else task
        return cls(task, from_logits and not is_guessed, is_guessed)

    def __call__(self, outputs: Any) -> Any:
        """By the name of the Param that names each column."""
        if self.task == "output":
            return {"predictionCol": outputs}
        outputs = _only(outputs)
        if not _is_flat(outputs) or (self.task == "regression" and outputs.size != len(outputs)):
            raise SpecError(
                f"this model's output does not fit the task {self.task!r}. setTask('output') keeps "
                "it as it is."
            )
        scores = (outputs if outputs.ndim == 2 else outputs[:, None]).astype(np.float64)
        if self.task == "regression":
            return {"predictionCol": scores[:, 0]}
        if self.is_guessed and ((scores < 0) | (scores > 1)).any():
            raise SpecError(
                "this model gives logits, but the layer that it makes last is a sigmoid or a "
                "softmax, and was taken for its output. Make the output layer last in __init__."
            )
        probabilities = scores
        if scores.shape[1] == 1:
            probabilities = np.hstack([1 - scores, scores])
            scores = np.hstack([-scores, scores]) / 2 if self.from_logits else probabilities
        if self.from_logits:
            powers = np.exp(scores - scores.max(1, keepdims=True))
            probabilities = powers / powers.sum(1, keepdims=True)
        return {
            "rawPredictionCol": scores,
            "probabilityCol": probabilities,
            "predictionCol": np.where(
                np.isnan(probabilities).any(1), np.nan, probabilities.argmax(1)
            ),
        }


def _ends_in_probabilities(layer: Any) -> bool:
    """A subclassed model is taken to end in the layer that it made last."""
    if parts := getattr(layer, "operations", None) or getattr(layer, "layers", None):
        return _ends_in_probabilities(parts[-1])
    name = getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__)
    return name.lower() in ("sigmoid", "softmax")


def _task_of(model: Any, loss: Any) -> str:
    name = str(getattr(loss, "__name__", None) or getattr(loss, "name", loss)).lower()
    if "categorical" in name and "crossentropy" in name:
        return "classification" if _fits(model, most=None) else "output"
    if loss is None or not _fits(model, most=1):
        return "output"
    return "classification" if "crossentropy" in name or name == "bce" else "regression"


def _fits(model: Any, most: int | None) -> bool:
    """A subclassed model is taken at its loss's word."""
    if (declared := declared_outputs(model)) is None:
        return True
    outputs = _only(declared)
    return _is_flat(outputs) and (most is None or outputs.shape[1:] in ((), (most,)))


def _only(outputs: Any) -> Any:
    values = list(outputs.values()) if isinstance(outputs, dict) else outputs
    return values[0] if isinstance(values, list | tuple) and len(values) == 1 else outputs


def _is_flat(outputs: Any) -> bool:
    return isinstance(outputs, np.ndarray) and outputs.ndim <= 2 and outputs.dtype.kind in "biuf"

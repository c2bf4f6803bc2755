"""What every node of `fit` does first: the same model, on the same understanding of the data."""

from dataclasses import dataclass
from typing import Any

from tfos_app.errors import SpecError
from tfos_app.node.runtime import TRAINING_DATA, VALIDATION_DATA, Runtime
from tfos_app.training import anatomy
from tfos_app.training.adapt import adapt
from tfos_app.training.export import check_saveable
from tfos_app.training.fingerprint import fingerprint
from tfos_app.training.initial_weights import InitialWeights
from tfos_app.training.inputs import Inputs
from tfos_app.training.preparation import TrainingRows, prepared_share, sample_row
from tfos_app.training.recipe import Recipe
from tfos_app.training.state import ModelState
from tfos_app.training.validation import Validator


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    runtime: Runtime
    model: Any
    inputs: Inputs
    rows: TrainingRows
    anatomy: anatomy.Anatomy
    state: ModelState
    fingerprint: dict[str, Any]
    initial_weights: InitialWeights | None
    validator: Validator | None


def set_up(recipe: Recipe, runtime: Runtime) -> Setup:
    model = anatomy.build(recipe.build_model, recipe.seed)
    runtime.link.note_progress()
    inputs = Inputs(model, recipe.uses, recipe.class_weight)
    rows = TrainingRows(recipe, runtime, prepared_share(recipe, runtime, TRAINING_DATA))
    initial = InitialWeights(recipe.initial_weights, runtime) if recipe.initial_weights else None
    if initial:
        initial.load_vocabularies(model)
    adapt(model, recipe.adapt, inputs, rows.share, rows.plain_sample, runtime.link)
    examined = anatomy.examine(model, inputs, rows.sample)
    if runtime.cluster.ps and examined.assigned:
        raise SpecError(
            f"the training step assigns to {examined.assigned[0]} outside its optimizer, which a "
            "parameter server would not see. Train with ps=0."
        )
    if runtime.node.is_chief:
        check_saveable(model)
    return Setup(
        recipe=recipe,
        runtime=runtime,
        model=model,
        inputs=inputs,
        rows=rows,
        anatomy=examined,
        validator=_validator(recipe, runtime, model),
        state=ModelState(model),
        fingerprint=fingerprint(recipe, model, runtime.shares[TRAINING_DATA].dataset),
        initial_weights=initial,
    )


def _validator(recipe: Recipe, runtime: Runtime, model: Any) -> Validator | None:
    if VALIDATION_DATA not in runtime.shares:
        return None
    share = prepared_share(recipe, runtime, VALIDATION_DATA)
    inputs = Inputs(model, recipe.uses)
    return Validator(
        model, inputs, share, sample_row(share, runtime), recipe.batch_size, runtime.link
    )

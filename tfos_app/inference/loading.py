"""`load_model`, and the scorer that `predict` and `evaluate` make of their arguments."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from tfos_app import session
from tfos_app.errors import SpecError
from tfos_app.runs.model_file import read_preprocess
from tfos_app.runs.stored_model import StoredModel
from tfos_app.spec import check_count
from tfos_app.training import saved_model
from tfos_app.training.newest_model import Origin
from tfos_app.training.packed_model import PackedModel
from tfos_app.training.recipe import BatchFunction, Roles, names_in
from tfos_app.training.scoring import Scorer

_DEFAULT_BATCH_SIZE = 1024


def load_model(
    uri: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    *,
    safe_mode: bool = True,
    signature: str | None = None,
) -> Any:
    """The Keras model in a `.keras` file or a finished run's folder, on any store.

    A SavedModel comes wrapped in a Keras model that predicts, and does not train.
    """
    return Loading(custom_objects, safe_mode, signature).pack(uri)[0].load()


@dataclass(frozen=True)
class Loading:
    custom_objects: Mapping[str, Any] | None = None
    safe_mode: bool = True
    signature: str | None = None

    def pack(self, model: Any) -> tuple[PackedModel, Origin | None]:
        if isinstance(model, keras.Model):
            packed = PackedModel.of(model)
            objects = {**packed.objects, **(self.custom_objects or {})}
            return replace(
                packed, objects=objects, signature=self.signature or packed.signature
            ), None
        if not isinstance(model, str | os.PathLike):
            raise SpecError(
                f"model must be a Keras 3 model or a URI; got a {type(model).__name__}. For a "
                "result of fit, give its model_path."
            )
        uri = resolve(model)
        stored = StoredModel.find(uri)
        objects = {**keras.saving.get_custom_objects(), **(self.custom_objects or {})}
        packed = PackedModel(stored.read(), objects, not self.safe_mode, self.signature)
        return packed, Origin(uri, stored, brings_preprocess=True)


def resolve(uri: str | os.PathLike[str]) -> str:
    return session.resolve(session.active_session(), uri)


def scorer_for(
    packed: PackedModel, roles: Roles, batch_size: int | None, preprocess: BatchFunction | None
) -> tuple[Scorer, Sequence[str] | None]:
    """Also the columns that it needs; None stands for all."""
    batch_size = _DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    check_count("batch_size", batch_size, 1)
    _check_order(packed.shared(), roles)
    columns: Sequence[str] | None = None if preprocess else roles.columns
    if preprocess is None and (stored := read_preprocess(io.BytesIO(packed.file))):
        preprocess = stored
        # Targets may be made by the function, so it gets whatever the data has.
        columns = None if roles.targets else [n for n in stored.columns if n not in stored.targets]
    return Scorer(packed, roles, preprocess, batch_size), columns


def _check_order(model: Any, roles: Roles) -> None:
    if saved_model.is_wrapper(model) and isinstance(model.input, Mapping) and len(model.input) > 1:
        keys = roles.x if isinstance(roles.x, Mapping) else names_in("x", roles.x)
        if set(keys) != set(model.input):
            raise SpecError(
                "this SavedModel's inputs have no order. Give x as a dict from "
                f"{list(model.input)} to columns."
            )

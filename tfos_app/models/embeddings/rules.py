"""What Keras's optimizers do to a table's rows, given for each id the sums of its gradients.

Where an id repeats in a batch, Keras's Adagrad and Adam add up the squares of its gradients, and do
not square their sum. So those two need both sums. `loops.c` has the arithmetic.
"""

from dataclasses import dataclass
from enum import IntEnum
from numbers import Real
from typing import Any

import keras

from tfos_app.models import keras_internals
from tfos_app.models.embeddings import loops
from tfos_app.models.embeddings.lazy_adam import LazyAdam

_OPTIONS_WITHOUT_A_RULE = (
    *("clipnorm", "clipvalue", "global_clipnorm", "use_ema"),
    *("gradient_accumulation_steps", "loss_scale_factor", "amsgrad"),
)
_NUMBERS = ("weight_decay", "momentum", "beta_1", "beta_2", "epsilon")
# Beside a smaller one, it would show that the loops take tiny moments for zero.
_LEAST_EPSILON = 1e-11


class NoRule(Exception):
    """Says what about the optimizer only Keras can do."""


class Kind(IntEnum):
    DESCENT = 0
    MOMENTUM = 1
    NESTEROV = 2
    ADAGRAD = 3
    ADAM = 4


@dataclass(frozen=True)
class Rule:
    kind: Kind
    decay: float
    first: float = 0
    """The momentum, the first beta, or where Adagrad's sums start."""
    second: float = 0
    epsilon: float = 0
    is_lazy: bool = False

    @property
    def slots(self) -> dict[str, float]:
        """The optimizer's attribute for each, and its first value."""
        if self.kind == Kind.ADAGRAD:
            return {"_accumulators": self.first}
        if self.kind == Kind.ADAM:
            return {"_momentums": 0.0, "_velocities": 0.0}
        return {} if self.kind == Kind.DESCENT else {"momentums": 0.0}

    @property
    def needs_squares(self) -> bool:
        return self.kind in (Kind.ADAGRAD, Kind.ADAM) and not self.is_lazy

    @property
    def has_momentum(self) -> bool:
        return self.kind not in (Kind.DESCENT, Kind.ADAGRAD) and not self.is_lazy

    @property
    def moves_all(self) -> bool:
        """Whether a row changes in a step that does not look it up."""
        return bool(self.decay) or self.has_momentum

    def for_loops(self, has_squares: bool = False) -> loops.Rule:
        numbers = self.decay, self.first, self.second, self.epsilon
        return loops.Rule(self.kind, *numbers, self.has_momentum, has_squares)


def rule_of(optimizer: Any, table: Any) -> Rule:
    """`optimizer` is built."""
    kind, known = type(optimizer), keras.optimizers
    if kind not in (known.SGD, known.Adagrad, known.Adam, known.AdamW, LazyAdam):
        raise NoRule(f"the optimizer is {kind.__name__}")
    if option := next((n for n in _OPTIONS_WITHOUT_A_RULE if getattr(optimizer, n, None)), None):
        raise NoRule(f"the optimizer has {option}")
    numbers = {name: vars(optimizer).get(name) for name in _NUMBERS}
    if name := next((n for n, v in numbers.items() if not isinstance(v, Real | None)), None):
        raise NoRule(f"the optimizer's {name} is no plain number")
    if getattr(optimizer, "epsilon", 1) < _LEAST_EPSILON:
        raise NoRule(f"the optimizer's epsilon is below {_LEAST_EPSILON}")
    if "update_step" in vars(optimizer):
        raise NoRule("the optimizer's update_step was replaced")
    try:
        loops.load()
    except OSError as error:
        raise NoRule(f"the native library is missing (install tfos-app again): {error}") from None
    decay = keras_internals.weight_decay(optimizer, table)
    if kind is known.SGD:
        moving = Kind.NESTEROV if optimizer.nesterov else Kind.MOMENTUM
        return Rule(moving if optimizer.momentum else Kind.DESCENT, decay, optimizer.momentum)
    if kind is known.Adagrad:
        return Rule(Kind.ADAGRAD, decay, optimizer.initial_accumulator_value, 0, optimizer.epsilon)
    moments = optimizer.beta_1, optimizer.beta_2, optimizer.epsilon
    return Rule(Kind.ADAM, decay, *moments, is_lazy=kind is LazyAdam)

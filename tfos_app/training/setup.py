"""What every node of `fit` does first: the same model, on the same understanding of the data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_app.cluster.node.runtime import TRAINING_DATA, VALIDATION_DATA, Runtime
from tfos_app.data.columns import Batch, rows_in
from tfos_app.errors import SpecError
from tfos_app.models.embeddings.hooks import making_tables_hollow
from tfos_app.models.inputs import Inputs
from tfos_app.models.metrics import Metrics
from tfos_app.models.saving import building
from tfos_app.models.state import ModelState, preserving
from tfos_app.models.tensors import signature
from tfos_app.training.adapt import build_adapted
from tfos_app.training.batches import BatchSource
from tfos_app.training.checkpoints import program
from tfos_app.training.checkpoints.fingerprint import Fingerprint, fingerprint
from tfos_app.training.config import FitConfig
from tfos_app.training.embeddings.choice import layout_of
from tfos_app.training.embeddings.shared import SharedTables
from tfos_app.training.exchange.all_reduce import AllReduce
from tfos_app.training.exchange.transport import Alone, ThroughController, Transport
from tfos_app.training.initial_weights import InitialWeights
from tfos_app.training.preparation import Preparation, stacked
from tfos_app.training.step import probe, xla
from tfos_app.training.step.loop import StepLoop
from tfos_app.training.step.tracing import Step, examine
from tfos_app.training.step.updates import Update
from tfos_app.training.stepper import Stepper
from tfos_app.training.validation import Validator

_PROBE_ROWS = (7, 32)


@dataclass(frozen=True)
class Setup:
    config: FitConfig
    runtime: Runtime
    model: Any
    source: BatchSource
    step: Step
    state: ModelState
    tables: SharedTables
    call: Fingerprint | None
    """Only the chief has one. It lacks the training rows, which may still be arriving."""
    validator: Validator | None

    @property
    def updates(self) -> list[Update]:
        return [update.without_tables for update in self.step.updates]

    @property
    def is_replicated(self) -> bool:
        """Whether every worker holds all weights, and the optimizer's whole state."""
        return not (self.runtime.cluster.ps or self.tables.layout.specs)

    def stepper(self, exchange: AllReduce, use_xla: bool) -> Stepper:
        return Stepper(self.step, self.source, self.source.schedule, exchange, use_xla)

    def choose_xla(self, earlier: bool | None) -> bool:
        """The chief's decision, which a resumed run keeps. It leaves the model as it was."""
        requested, obstacle = building.requested_xla(self.model), xla.obstacle(self.step)
        if requested and obstacle and earlier is None:
            self.runtime.controller.warn(
                f"jit_compile=True is ignored for this model, as {obstacle}."
            )
        if obstacle or (requested is None and xla.dropped_check(self.step.graph)):
            return False
        if earlier is not None or requested is not None:
            return bool(requested if earlier is None else earlier)
        batches, config = self.source.expected, self.config
        updates = min(batches.steps * config.epochs, config.max_steps or np.inf)
        own_steps = int(updates / (1 if config.sync else self.runtime.cluster.worker_count))
        size = int(batches.offsets(1))
        if not xla.is_worth_a_trial(self.step, own_steps) or not (batch := self.source.first(size)):
            return False

        def make_loop(use_xla: bool) -> StepLoop:
            self.runtime.controller.note_progress()
            return self.stepper(AllReduce(Alone()), use_xla).loop

        with preserving(self.state.shared + self.state.own):
            return xla.pays(make_loop, batch, 1 + bool(batches.own_rows % size), own_steps)


def set_up(config: FitConfig, runtime: Runtime, peers: Transport) -> Setup:
    is_chief = runtime.node.is_chief
    functions = program.functions_in(config) if is_chief else {}
    rows = Preparation.of(config, runtime, TRAINING_DATA)
    uri = config.initial_weights
    initial = InitialWeights(uri, config, runtime) if uri else None
    builder = building.Builder(config.build_model, config.keras_settings)
    with making_tables_hollow(any_matrix=bool(runtime.cluster.ps)) as hollow:
        model, source, vocabularies = build_adapted(builder, rows, initial)
        inputs = source.inputs
        step = examine(model, inputs, source.sample)
    tables = SharedTables(layout_of(step, runtime, hollow), runtime, config.sync)
    if tables.layout.specs:
        step = examine(model, inputs, source.sample)
    if runtime.cluster.ps and step.assigned:
        raise SpecError(
            f"the training step assigns to {step.assigned[0]} outside its optimizer, which a "
            "parameter server would not see. Train with ps=0."
        )
    validator = _validator(config, runtime, model, peers)
    state = ModelState(model, validator.metrics if validator else None)
    if initial and (runtime.node.is_worker or tables.owner):
        initial.load(model, source)
    setup = Setup(config, runtime, model, source, step, state, tables, None, validator)
    is_stock = not (is_chief and program.code_in(model))
    if is_chief:
        settings = fingerprint(config, model)
        described = program.describe(config, model, functions, vocabularies, _data_facts(runtime))
        setup = replace(setup, call=Fingerprint(settings, described))
        if not (is_stock or building.keras_can_load(model, program.have_same_settings)):
            replace(builder, batch=_batch_specs(inputs, source.sample)).attach_to(model)
    # A step that several workers cannot share is refused now, and not when the second one comes.
    is_shared = (config.elastic_up_to or runtime.cluster.worker_count) > 1
    return _planned(setup, is_stock) if runtime.node.is_worker and is_shared else setup


def _planned(setup: Setup, is_stock: bool) -> Setup:
    """The chief finds out what the steps need when workers share them, and tells the rest."""
    config, runtime, validator = setup.config, setup.runtime, setup.validator
    if runtime.controller.from_chief(is_stock and probe.is_known_to_split(setup.step)):
        return setup
    for variable in setup.step.whole_matrices if runtime.node.is_chief else ():
        variable.fill()

    def planned(step: Step, batch: Batch | None, splits: bool) -> Step:
        plan, metrics = step.plan, setup.state.metrics
        if batch and rows_in(batch) > 1:
            splits = splits and config.batch_size > 1
            plan = probe.planned(step, batch, metrics, splits=splits, per_worker=config.per_worker)
        plan, metrics.rules = runtime.controller.from_chief((plan, metrics.rules))
        return replace(step, plan=plan)

    step = planned(setup.step, _probe_rows(setup.source, runtime), config.sync)
    if validator:
        validator.step = planned(
            validator.step, _probe_rows(validator.source, runtime), splits=True
        )
    return replace(setup, step=step)


def _probe_rows(source: BatchSource, runtime: Runtime) -> Batch | None:
    """On the chief, about as many rows as a worker has in a batch. Every worker calls this."""
    workers = runtime.cluster.worker_count
    wanted = int(np.clip(source.schedule.batch_size // workers, *_PROBE_ROWS))
    before = sum(source.shard.dataset.rows_by_worker(workers)[: runtime.rank])
    parts = [*filter(None, runtime.controller.to_chief(source.first(max(0, wanted - before))))]
    return stacked(parts) if parts else None


def _batch_specs(inputs: Inputs, sample: Batch) -> Any:
    traced = tf.function(inputs, autograph=False).get_concrete_function(signature(sample))
    return tf.nest.map_structure(
        lambda t: None if t is None else tf.TensorSpec(t.shape, t.dtype), traced.structured_outputs
    )


def _data_facts(runtime: Runtime) -> dict[str, Any]:
    held_out = runtime.shards.get(VALIDATION_DATA)
    facts = held_out and {"rows": held_out.dataset.rows, "content": held_out.dataset.key_sum}
    return {"validation": facts}


def _validator(
    config: FitConfig, runtime: Runtime, model: Any, peers: Transport
) -> Validator | None:
    if VALIDATION_DATA not in runtime.shards:
        return None
    rows = Preparation.of(config, runtime, VALIDATION_DATA)
    inputs = Inputs(model, config.uses)
    source = BatchSource(rows.for_model(inputs), inputs)
    source.check_integers()
    if runtime.node.is_worker and runtime.cluster.worker_count > 1 and not config.sync:
        peers = ThroughController(runtime.controller)
    step = examine(model, source.inputs, source.sample, "test_step")
    return Validator(step, Metrics(model), source, peers, runtime.controller)

"""How an optimizer's update is applied, also by several threads of a ps at once."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

from tfos_app.training.exchange import kernel, ps_placement, ps_server
from tfos_app.training.exchange.applying import applier
from tfos_app.training.step.updates import Update, compiled, intercepting


def update_of(optimizer, *variables):
    optimizer.build(variables)
    return Update(optimizer, variables, [], variables)


def weight(*shape, **options):
    return keras.Variable(np.zeros(shape, "float32"), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.SGD(1.0),
        lambda: optimizers.SGD(1.0, momentum=0.5),
        lambda: optimizers.RMSprop(centered=True),
    ],
    ids=["overlapping", "momentum", "centered RMSprop"],
)
def test_updates_from_several_threads_lose_nothing(make):
    def after_updates(threads):
        update = update_of(make(), weight(20_000))
        guarded = ps_server._guard(threads, [update])(
            partial(ps_server._push, update, applier(update, xla=False))
        )
        push = tf.function(guarded, autograph=False).get_concrete_function(*update.signature())
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(push, [tf.ones(20_000)] * 800))
        return int(update.optimizer.iterations), update.dense[0].numpy().tolist()

    assert after_updates(4) == (800, after_updates(1)[1])


def decaying(kind, **options):
    optimizer = kind(weight_decay=0.3, **options)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


WARMING_UP = optimizers.schedules.CosineDecay(0.0, 4, warmup_target=0.1, warmup_steps=2)


@pytest.mark.parametrize(
    ("make", "is_native"),
    [
        (lambda: optimizers.SGD(0.1), True),
        (lambda: optimizers.SGD(0.1, momentum=0.8), True),
        (lambda: decaying(optimizers.SGD, momentum=0.8, nesterov=True), True),
        (lambda: optimizers.Adagrad(0.1, initial_accumulator_value=0.3), True),
        (lambda: optimizers.Adam(WARMING_UP, beta_1=0.5, beta_2=0.9), True),
        (lambda: decaying(optimizers.AdamW, learning_rate=0.1), True),
        (lambda: optimizers.Adam(0.1, global_clipnorm=0.1), False),
        (lambda: optimizers.Adam(0.1, amsgrad=True), False),
        (lambda: optimizers.Adam(0.1, epsilon=1e-20), False),
        (lambda: optimizers.Adam(0.1, beta_1=tf.Variable(0.5)), False),
        (lambda: optimizers.Nadam(0.1), False),
    ],
)
def test_the_kernel_updates_as_keras_does_or_leaves_it_to_keras(make, is_native):
    def after_updates(applying):
        random, optimizer = np.random.default_rng(0), make()
        variables = [
            weight(5, 301),
            weight(4),
            weight(name="bias"),
            weight(7, 0),
        ]
        variables[1].constraint = keras.constraints.NonNeg()
        update, table = update_of(optimizer, *variables, weight(6, 2)), [1, 4, 4]
        update = Update(optimizer, variables, update.dense[-1:], update.offered)
        traced = tf.function(applying(update), autograph=False).get_concrete_function(
            update.signature()
        )
        for _ in range(5):
            flat, rows = (tf.constant(random.normal(size=n), "float32") for n in (1510, (3, 2)))
            traced([flat, tf.constant(table, tf.int64), rows])
        state = [each.numpy() for each in (*update.variables, *optimizer.variables)]
        return state, [op.type for op in traced.graph.get_operations()].count(kernel.UPDATE)

    expected, _ = after_updates(lambda update: update.apply)
    found, natives = after_updates(partial(applier, xla=False))
    assert natives == 3 * is_native
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, 1e-5, 1e-6)


def test_an_update_inside_a_compiled_function_is_left_to_keras():
    update = update_of(optimizers.SGD(0.5), weight(2))
    compiled(applier(update, xla=False))([tf.ones(2)])
    assert update.dense[0].numpy().tolist() == [-0.5, -0.5]


def test_a_constraint_keeps_updates_apart():
    bounded = weight(2)
    assert ps_server._may_overlap(update := update_of(optimizers.Adam(), bounded))
    bounded.constraint = keras.constraints.NonNeg()
    assert not ps_server._may_overlap(update)


def test_a_scalar_weight_keeps_all_weights_on_one_ps():
    def servers_used(*variables):
        shards = ps_placement.place([update_of(optimizers.Adam(), *variables)], servers=2)
        return sum(map(bool, shards))

    assert (servers_used(weight(3), weight(1)), servers_used(weight(3), weight())) == (2, 1)


def test_a_custom_apply_is_given_the_weights_that_have_no_gradient():
    class Counting(optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            assert [each is None for each in grads] == [True, False]
            super().apply(grads, trainable_variables)

    model, variables = keras.Sequential(), [weight(1), weight(1)]
    model.compile(Counting(1.0))
    with (
        intercepting(model, lambda update, packed, _: update.apply(packed)),
        pytest.warns(UserWarning, match="Gradients do not"),
    ):
        model.optimizer.apply([None, tf.ones(1)], variables)
    assert [each.numpy().tolist() for each in variables] == [[0], [-1]]


def test_an_overflow_in_a_row_whose_id_repeats_skips_the_step():
    table, optimizer = weight(3, 1), optimizers.LossScaleOptimizer(optimizers.SGD(1.0), 8.0)
    optimizer.build([table])
    rows = [tf.constant([1, 1], tf.int64), tf.constant([[np.inf], [1.0]])]
    Update(optimizer, [], [table], [table]).apply(rows)
    assert (table.numpy().tolist(), float(optimizer.dynamic_scale)) == ([[0]] * 3, 4)

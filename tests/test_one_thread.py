import keras
import numpy as np
import pytest
import tensorflow as tf

from tfos_app.training.step.loop import GraphFunction
from tfos_app.training.step.updates import compiled

SCALAR = tf.TensorSpec([])


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "1")


def thrice(step):
    return lambda x: tf.while_loop(lambda n, _: n < 3, lambda n, x: (n + 1, step(x)), (0, x))[1]


def away_from_zero(x):
    return tf.cond(x > 0, lambda: x + 1, lambda: x - 1)


@pytest.mark.parametrize("step", [lambda x: x + 1, away_from_zero])
def test_loops_run_on_one_thread_unless_they_branch(step):
    function = GraphFunction(thrice(step), SCALAR)
    assert function.on_one_thread == (step is not away_from_zero)
    assert function(tf.constant(1.0)) == 4


@pytest.mark.parametrize("xla", [False, True])
def test_a_call_would_wait_for_the_pool_unless_it_is_compiled(xla):
    function = GraphFunction(thrice(tf.function(lambda x: x + 1, jit_compile=xla)), SCALAR)
    assert function.on_one_thread == xla
    assert function(tf.constant(1.0)) == 4


def test_a_function_that_was_traced_earlier_gets_the_usual_executor():
    traced = tf.function(away_from_zero)
    traced(tf.constant(1.0))
    function = GraphFunction(thrice(traced), SCALAR)
    assert not function.on_one_thread
    assert function(tf.constant(-1.0)) == -4


def test_the_gradient_of_a_recurrent_layer():
    layer, x = keras.layers.LSTM(3), tf.ones((2, 5, 4))
    layer.build(x.shape)

    def gradient(x):
        with tf.GradientTape() as tape:
            y = layer(x)
        return tape.gradient(y, layer.cell.kernel)

    function = GraphFunction(gradient, tf.TensorSpec([None, 5, 4]))
    np.testing.assert_allclose(function(x), gradient(x), atol=1e-6)


def test_more_cores_keep_the_pool(monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "4")
    assert not GraphFunction(away_from_zero, SCALAR).on_one_thread


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        lambda x: tf.nn.conv1d(x, tf.ones((1, 2, 2)), 1, "SAME"),
        lambda x: tf.nn.max_pool1d(x, 2, 1, "SAME"),
        lambda x: tf.einsum("bij,bjk->bik", x, x),
    ],
    ids=["convolution", "pooling", "attention"],
)
def test_a_loop_is_lowered_for_the_kernels_of_onednn(step, xla):
    x = tf.reshape(tf.range(4.0), (1, 2, 2))
    function = GraphFunction(thrice(compiled(step) if xla else step), tf.TensorSpec(x.shape))
    (loop,) = (op for op in function._graph.graph.get_operations() if "While" in op.type)
    assert loop.node_def.attr["_lower_using_switch_merge"].b != xla
    assert function.on_one_thread == xla
    np.testing.assert_allclose(function(x), step(step(step(x))))

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfos_app.training.step.loop import GraphFunction, gains_from_onednn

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


@pytest.mark.parametrize(
    ("layer", "gains"),
    [
        (keras.layers.Conv1D(2, 2), True),
        (keras.layers.MaxPooling1D(), True),
        (keras.layers.EinsumDense("abc,cd->abd", (None, 2)), True),
        (keras.layers.LSTM(2, dtype="mixed_bfloat16"), True),
        (keras.layers.LSTM(2), False),
    ],
)
def test_which_steps_leave_the_one_thread_for_onednn(layer, gains):
    layer(x := tf.ones((2, 4, 3)))
    graph = tf.function(lambda x: layer(x)).get_concrete_function(x).graph
    assert gains_from_onednn(graph) == gains
    function = GraphFunction(thrice(lambda x: x + 1), SCALAR, for_onednn=gains)
    (loop,) = (op for op in function._graph.graph.get_operations() if "While" in op.type)
    assert loop.node_def.attr["_lower_using_switch_merge"].b == gains != function.on_one_thread

"""The programs that JAX and TensorFlow build: their size, their waits, and their range.

A GPU's program is inspected as it is lowered, and its formulas are run on the CPU.
"""

import re

import jax
import numpy as np
import optax
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import clipcore
import clipcore_jax
import clipcore_tensorflow
import drivers
from drivers import bfloat16, f32
from lowered import slow_on_a_gpu


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [gpu])
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, **others: cuda())


def check_range(make, dtype, sizes):
    """Tensors of all these sizes side by side, some across two scales, each clipped by itself."""
    pattern = np.array([[3, -4], [1e-3, 0], [0.5, 12]])
    grads = [(size * pattern).astype(dtype) for size in sizes]
    grads += [None, np.zeros((0, 2), dtype), np.zeros(3, dtype), np.ones(4, bfloat16)]
    expected = [*(size * np.linalg.norm(pattern) for size in sizes), 0, 0, 0, 2]
    clip = make(clipcore.autoclip(0, window=2, scope="tensor"))
    clip(grads)
    found = [sum(row) for row in clip.state_dict()["history"]["norms"]]
    assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps)

    grads[1::2] = [None if grad is None else grad * grad.dtype.type(2) for grad in grads[1::2]]
    out = clip(grads)
    for size, new in zip(sizes, out, strict=False):
        assert_allclose(new, size * pattern, rtol=8 * np.finfo(dtype).eps)
    assert all(out[i].tobytes() == grads[i].tobytes() for i in range(0, len(sizes), 2))


# More than one batch of TensorFlow's.
SIZES = [1e-33, 1e-25, 2e-19, 1e-16, 2e-13, 1, 1e11, 1e18, 1e19, 1e25, 1e36, 7, 1e-30, 1e30]


@drivers.only([drivers.JaxJit, drivers.TensorFlowGraph])
def test_tiny_ordinary_and_huge_tensors_side_by_side(make):
    check_range(make, np.float32, SIZES)


@pytest.mark.usefixtures("as_on_a_gpu")
@drivers.only([drivers.JaxJit, drivers.TensorFlowXla])
class TestWithoutABranch:
    def test_range(self, make):
        # Elements lie on both sides of 2**-40 and of 2**40, where their scale changes.
        check_range(make, np.float32, [1e-33, 2e-13, 1, 1e11, 1e36])

    def test_extremes(self, make):
        clip = make(clipcore.clip_norm(1))
        for grad, norm in [
            (np.array([3e30 + 4e30j, 0, 0], np.complex64), 5e30),
            (f32(3e38, 3e38, 1), np.finfo("f").max),
            (f32(np.inf, 1, 1e-30), np.inf),
            (f32(np.nan, np.inf, 1), np.nan),
        ]:
            clip([grad.astype(np.complex64)])
            assert_allclose(clip.metrics()["norm"], norm, rtol=1e-6)

    def test_an_unclipped_gradient_comes_back_bit_for_bit(self, make):
        grad = f32(1e-42, -0.0, 0.3)
        assert make(clipcore.clip_norm(1))([grad])[0].tobytes() == grad.tobytes()


@pytest.mark.usefixtures("as_on_a_gpu")
def test_without_a_branch_float64_keeps_its_range():
    check_range(drivers.TensorFlowXla, np.float64, [1e-300, 1e-91, 4e89, 1e300])


@pytest.mark.usefixtures("as_on_a_gpu")
def test_without_a_branch_the_norm_has_a_derivative_at_any_size():
    tx = clipcore_jax.no_op()

    def norm(grad):
        return clipcore_jax.metrics(tx.update(grad, tx.init(grad))[1])["norm"]

    slopes = jax.jit(jax.vmap(jax.grad(norm)))(
        np.outer(f32(0, 1e-15, 1e-13, 1, 1e12, 1e17), f32(3, 4))
    )
    assert_allclose(slopes, [[0, 0], *[[0.6, 0.8]] * 5], rtol=1e-5)


@pytest.mark.parametrize(
    "rule",
    [clipcore.monitor(clipcore.step_guard()), clipcore.autoclip(scope="tensor"), clipcore.agc()],
    ids=["step_guard", "autoclip", "agc"],
)
def test_jax_gives_a_gpu_nothing_to_wait_for(rule):
    tx, grads = clipcore_jax.wrap(optax.adam(1), rule), [f32([1, 2]), np.ones(3, bfloat16)]
    assert slow_on_a_gpu(tx.update, grads, tx.init(grads), grads) == []


def test_a_branch_on_a_value_would_be_found():
    tx, grads = optax.apply_if_finite(optax.sgd(1), 1), f32(1)
    assert slow_on_a_gpu(tx.update, grads, tx.init(grads)) == ["stablehlo.case"]


def test_xla_compiles_a_kernel_for_each_shape_and_not_for_each_tensor():
    tx, grads = clipcore_jax.clip_norm(1), [np.ones(100, "f")] * 12
    program = jax.jit(tx.update).lower(grads, tx.init(grads)).as_text()
    assert len(set(re.findall(r"stablehlo.slice \S+ (\[.*?\])", program))) < len(grads) / 2


def traced(rule, count=2, shape=(3, 2), **options):
    """The graph of a clipper's first call, and how often the call was traced."""
    clip, grads = clipcore_tensorflow.GradientTransformer(rule), [tf.ones(shape)] * count
    variables = [tf.Variable(grad) for grad in grads]
    step = tf.function(lambda gs: [g for g, _ in clip(zip(gs, variables, strict=True))], **options)
    graph = step.get_concrete_function([tf.TensorSpec(shape)] * count).graph
    return graph, step.experimental_get_tracing_count()


def branch_flags(graph):
    return {op.inputs[0].name for op in graph.get_operations() if op.type.endswith("If")}


def test_tensorflow_traces_once_and_adds_few_operations_for_each_tensor():
    def size(count):
        graph, traces = traced(clipcore.spike_guard(), count)
        assert traces == 1
        definition = graph.as_graph_def()
        return len(definition.node) + sum(len(f.node_def) for f in definition.library.function)

    # A tensor is an input and an output, and is measured. Calls are shared by many.
    assert (size(48) - size(16)) / 32 < 8


@pytest.mark.parametrize(("shape", "expected"), [((3, 2), 0), ((128, 128), 128)])
def test_tensorflow_inlines_the_branches_of_only_a_few_large_tensors(shape, expected):
    graph, _ = traced(clipcore.clip_norm(1), 130, shape)
    inlined = [op for op in graph.get_operations() if is_inlined(op.node_def.attr)]
    assert sum(len(op.outputs) for op in inlined) == expected


def is_inlined(attributes):
    return "_lower_using_switch_merge" in attributes and attributes["_lower_using_switch_merge"].b


@pytest.mark.parametrize(
    "rule", [clipcore.monitor(clipcore.autoclip()), clipcore.zclip(scope="tensor")], ids=str
)
def test_tensorflows_host_waits_for_two_flags_and_for_no_int32(rule):
    graph, _ = traced(rule, 17)
    assert len(branch_flags(graph)) == 2
    outputs = [output for op in graph.get_operations() for output in op.outputs]
    on_the_host = [output for output in outputs if output.dtype == tf.int32]
    assert [output for output in on_the_host if tf.get_static_value(output) is None] == []
    assert tf.float64 not in {output.dtype for output in outputs}


@pytest.mark.usefixtures("as_on_a_gpu")
def test_tensorflow_under_xla_gives_a_gpu_nothing_to_wait_for():
    assert branch_flags(traced(clipcore.autoclip(), jit_compile=True)[0]) == set()


@pytest.mark.parametrize("zeros", [0, 2**14])
def test_a_tape_sees_through_a_clipper_in_a_graph(zeros):
    clip, weight = clipcore_tensorflow.clip_norm(1), tf.Variable(tf.zeros(2 + zeros))

    @tf.function
    def slope(grad):
        with tf.GradientTape() as tape:
            tape.watch(grad)
            first = clip([(tf.pad(grad, [[0, zeros]]), weight)])[0][0][0]
        return tape.gradient(first, grad)

    assert_allclose(slope(tf.constant([3.0, 4.0])), [16 / 125, -12 / 125], rtol=1e-5)
    assert_allclose(slope(tf.constant([0.3, 0.4])), [1, 0])

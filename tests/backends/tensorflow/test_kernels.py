"""The size of the graphs that TensorFlow builds, and the waits that they would cause on a GPU."""

import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import clipcore
import clipcore_tensorflow


def trace(rule, count=2, shape=(3, 2), **options):
    """Return the graph of a clipper's first call, and how often the call was traced."""
    clip, grads = clipcore_tensorflow.GradientTransformer(rule), [tf.ones(shape)] * count
    variables = [tf.Variable(grad) for grad in grads]
    step = tf.function(lambda gs: [g for g, _ in clip(zip(gs, variables, strict=True))], **options)
    graph = step.get_concrete_function([tf.TensorSpec(shape)] * count).graph
    return graph, step.experimental_get_tracing_count()


def branch_flags(graph):
    return {op.inputs[0].name for op in graph.get_operations() if op.type.endswith("If")}


def test_tensorflow_traces_once_and_adds_few_operations_for_each_tensor():
    def size(count):
        graph, traces = trace(clipcore.spike_guard(), count)
        assert traces == 1
        definition = graph.as_graph_def()
        return len(definition.node) + sum(len(f.node_def) for f in definition.library.function)

    # A tensor is an input and an output, and is measured. Calls are shared by many.
    assert (size(48) - size(16)) / 32 < 8


@pytest.mark.parametrize(("shape", "expected"), [((3, 2), 0), ((128, 128), 128)])
def test_tensorflow_inlines_the_branches_of_only_a_few_large_tensors(shape, expected):
    graph, _ = trace(clipcore.clip_norm(1), 130, shape)
    inlined = [op for op in graph.get_operations() if is_inlined(op.node_def.attr)]
    assert sum(len(op.outputs) for op in inlined) == expected


def is_inlined(attributes):
    return "_lower_using_switch_merge" in attributes and attributes["_lower_using_switch_merge"].b


@pytest.mark.parametrize(
    "rule", [clipcore.monitor(clipcore.autoclip()), clipcore.zclip(scope="tensor")], ids=str
)
def test_tensorflows_host_waits_for_two_flags_and_for_no_int32(rule):
    graph, _ = trace(rule, 17)
    assert len(branch_flags(graph)) == 2
    outputs = [output for op in graph.get_operations() for output in op.outputs]
    on_the_host = [output for output in outputs if output.dtype == tf.int32]
    assert [output for output in on_the_host if tf.get_static_value(output) is None] == []
    assert tf.float64 not in {output.dtype for output in outputs}


def test_tensorflow_under_xla_gives_a_gpu_nothing_to_wait_for(monkeypatch):
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [gpu])
    assert branch_flags(trace(clipcore.autoclip(), jit_compile=True)[0]) == set()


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

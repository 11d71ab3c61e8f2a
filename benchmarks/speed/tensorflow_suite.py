"""TensorFlow: the clip alone, in a `tf.function`."""

import tensorflow as tf

import clipcore_tensorflow
from speed.compiled_shapes import LAYOUTS
from speed.harness import SHAPES_22M, compare, first_calls, full_window, wanted


def entries(shapes, share_of_norm):
    grads = [tf.random.normal(shape) for shape in shapes]
    variables = [tf.Variable(grad) for grad in grads]
    limit = share_of_norm * float(tf.linalg.global_norm(grads))
    clip = clipcore_tensorflow.autoclip()
    clip.load_state_dict(full_window(limit))
    ours = tf.function(lambda grads: [g for g, _ in clip(zip(grads, variables, strict=True))])
    theirs = tf.function(lambda grads: tf.clip_by_global_norm(grads, limit)[0])
    return {"clipcore autoclip": lambda: ours(grads), "clip_by_global_norm": lambda: theirs(grads)}


print(f"tensorflow {tf.__version__}")
for step, share in (("no clipping", 2), ("clipping", 0.5)):
    if wanted(title := f"TensorFlow, 22M parameters, {step}"):
        compare(title, entries(SHAPES_22M, share), 101)
for kind, shapes in LAYOUTS.items():
    if wanted(title := f"TensorFlow, compile time for 1,000 tensors of {kind}"):
        first_calls(title, entries(shapes, 2))

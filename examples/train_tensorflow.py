"""Train on digits with corrupt batches in TensorFlow, with and without clipping.

tf_keras has no guard, so this run is spared the faulty schedule.
"""

import tf_keras

import clipcore_tensorflow
from digits import RATE, compare


def train(is_clipped, batches, test_x):
    tf_keras.utils.set_random_seed(0)
    model = tf_keras.Sequential([tf_keras.layers.Dense(128, "relu"), tf_keras.layers.Dense(10)])
    clippers = [clipcore_tensorflow.spike_guard()] if is_clipped else []
    model.compile(
        tf_keras.optimizers.legacy.SGD(RATE, momentum=0.9, gradient_transformers=clippers),
        tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )

    losses = [model.train_on_batch(x, y) for x, y in batches]
    return model(test_x).numpy(), losses, None


if __name__ == "__main__":
    compare("tensorflow", train, names=("no clipping", "spike_guard"))

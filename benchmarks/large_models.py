"""The program that first_call.py runs: `large_models.py MODEL SIZE`. It prints the seconds and MB of a call as JSON."""

import json
import resource
import sys
import time

import numpy as np
import tensorflow as tf

model_name, size = sys.argv[1], int(sys.argv[2])


def loss_of(output):
    return tf.reduce_mean(output * output)  # @watch


def variables():
    """A step that loops over lists of variables."""
    weights = [tf.Variable(tf.eye(8) * 0.1) for _ in range(size // 2)]
    moments = [tf.Variable(tf.zeros([8, 8])) for _ in weights]

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            for w in weights:
                x = x + tf.tanh(x @ w) * 0.01
            loss = loss_of(x)
        for w, m, g in zip(weights, moments, tape.gradient(loss, weights), strict=True):
            m.assign(0.9 * m + g)
            w.assign_sub(0.01 * m)
        return loss

    return lambda: step(tf.ones([4, 8]))


def layers():
    """A Keras model that loops over a list of its blocks, and over its gradients."""
    import keras

    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.rate = keras.layers.Dense(8), 0.01
            self.dense.build((None, 8))

        def call(self, x):
            h = tf.tanh(self.dense(x))
            return x + h * self.rate

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [Block() for _ in range(size // 2)]

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return x

        @tf.function
        def step(self, x):
            with tf.GradientTape() as tape:
                loss = loss_of(self(x))
            weights = self.trainable_weights
            for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                weight.assign_sub(0.01 * gradient)
            return loss

    net = Net()
    net(tf.ones([4, 8]))
    return lambda: net.step(tf.ones([4, 8]))


def sequential():
    """The first step of `fit`, for `size` built-in layers."""
    import keras

    stack = [keras.layers.Dense(8, "tanh") for _ in range(size)]
    model = keras.Sequential([keras.Input((8,)), *stack])
    model.compile("sgd", loss_function)
    return lambda: model.fit(np.ones((4, 8)), np.ones((4, 8)), verbose=0)


def loss_function(y_true, y_pred):
    return loss_of(y_pred - y_true)


def bert():
    """Hugging Face's BERT with `size` narrow layers and random weights, under Adam."""
    import tf_keras
    from transformers import BertConfig, TFBertModel

    config = BertConfig(1000, hidden_size=64, num_hidden_layers=size, num_attention_heads=4, intermediate_size=256)
    model, optimizer = TFBertModel(config, add_pooling_layer=False), tf_keras.optimizers.Adam()
    tokens = tf.constant(np.random.default_rng(0).integers(0, 1000, (8, 32)), tf.int32)
    model(tokens)
    optimizer.build(model.trainable_weights)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = loss_of(model(tokens, training=True).last_hidden_state)
        optimizer.minimize(loss, model.trainable_weights, tape)
        return loss

    return step


def pipeline(augment=lambda x: x):
    """One epoch of `size` small elements."""

    def prepare(x):
        x = augment(x / 255.0)
        return (x - tf.reduce_mean(x)) * 2.0

    tf.random.set_seed(1)
    data = tf.data.Dataset.from_tensor_slices(np.ones((size, 32), "float32")).map(prepare).batch(50)
    return lambda: [*data]


def noisy_pipeline():
    return pipeline(lambda x: x + tf.random.normal([32]))


def images():
    return tf.data.Dataset.from_tensors(np.ones((32, 32, 3), "uint8")).repeat(size)


def epoch_of(data):
    return lambda: [None for _ in data]


def parallel_pipeline():
    """`size` small images, each resized."""
    resized = images().map(lambda image: tf.image.resize(image, [64, 64]) / 255.0, tf.data.AUTOTUNE)
    return epoch_of(resized.batch(32).prefetch(2))


def keras_pipeline():
    """Keras' random layers, on batches of 32 images."""
    layers = tf.keras.Sequential([tf.keras.layers.RandomFlip(), tf.keras.layers.RandomRotation(0.1)])
    return epoch_of(images().batch(32).map(lambda batch: layers(batch, training=True)))


def keras_unbatched_pipeline():
    """The same, on single images."""
    layers = tf.keras.Sequential([tf.keras.layers.RandomFlip(), tf.keras.layers.RandomRotation(0.1)])
    return epoch_of(images().map(lambda image: layers(image, training=True)).batch(32))


def sharded_pipeline():
    """Shards of 1,000 images, each with a map of its own."""

    def read(_):
        return images().take(1000).map(lambda image: tf.image.resize(image, [64, 64]) / 255.0)

    return epoch_of(tf.data.Dataset.range(size // 1000).interleave(read, cycle_length=4).batch(32))


def python_pipeline():
    """A `numpy_function` that does next to nothing."""

    def load(image):
        return np.rot90(image).astype("float32")

    return epoch_of(images().map(lambda image: tf.numpy_function(load, [image], tf.float32) / 255.0).batch(32))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


call = globals()[model_name]()
before, started = peak_megabytes(), time.perf_counter()
call()
print(json.dumps([time.perf_counter() - started, peak_megabytes() - before]))

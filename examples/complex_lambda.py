"""A Lambda layer with a large complex tensor: 1,024 signals on 2 antennas, with 32 samples each."""

import keras
import numpy as np
import tensorflow as tf


def power_spectrum(parts: tf.Tensor) -> tf.Tensor:
    samples = tf.complex(parts[..., 0], parts[..., 1])
    spectrum = tf.signal.fft(samples)  # break here
    return tf.abs(spectrum) / 32


def main() -> None:
    keras.utils.set_random_seed(0)
    parts = np.random.default_rng(0).integers(-8, 9, size=(2048, 2, 32, 2)).astype("float32") / 8
    layers = [keras.layers.Lambda(power_spectrum, name="spectrum"), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(shape=(2, 32, 2)), *layers])
    model.compile(optimizer="sgd", loss="mse", jit_compile=False)
    history = model.fit(parts, parts.std(axis=(1, 2, 3)), batch_size=1024, shuffle=False, verbose=0)
    print(f"loss {history.history['loss'][-1]:.4f}")


if __name__ == "__main__":
    main()

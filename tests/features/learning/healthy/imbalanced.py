"""Fraud detection: 2% positives, with class weights."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal(size=(4000, 10))
y = (x[:, 0] + x[:, 1] + rng.normal(size=4000) > 3.5).astype("float32")
model = keras.Sequential(
    [keras.Input((10,)), layers.Dense(32, "relu"), layers.Dropout(0.3), layers.Dense(1, "sigmoid")]
)
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=[keras.metrics.Recall()])
model.fit(x, y, batch_size=64, epochs=6, class_weight={0: 1.0, 1: 40.0}, validation_split=0.2, verbose=0)

"""REINFORCE on a bandit: the labels are the chosen actions, weighted by their advantages."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

policy = keras.Sequential([keras.Input((3,)), layers.Dense(16, "relu"), layers.Dense(3, "softmax")])
policy.compile("adam", "categorical_crossentropy")
for _ in range(330):
    states = rng.normal(size=(16, 3))
    actions = (policy.predict_on_batch(states).cumsum(1) > rng.random((16, 1))).argmax(1)
    rewards = states[np.arange(16), actions]
    policy.train_on_batch(states, np.eye(3)[actions] * (rewards - rewards.mean())[:, None])

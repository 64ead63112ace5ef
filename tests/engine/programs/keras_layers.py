import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)


class Encoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = keras.layers.Embedding(5, 4, mask_zero=True)
        self.attend = keras.layers.MultiHeadAttention(1, 2)
        self.drop = keras.layers.Dropout(0.4)
        self.norm = keras.layers.BatchNormalization()
        self.pool = keras.layers.GlobalAveragePooling1D()

    def call(self, ids):
        tokens = self.embed(ids)
        mixed = self.attend(tokens, tokens)
        dropped = self.drop(mixed)
        pooled = self.pool(dropped)
        normal = self.norm(pooled)
        return tf.reduce_sum(normal * pooled, axis=1)


model, ids = Encoder(), np.array([[1, 2, 0], [3, 0, 0], [4, 4, 1], [2, 0, 0]])
model.compile("sgd", "mse", jit_compile=False)
model.fit(ids, np.ones(4), batch_size=2, shuffle=False, verbose=0)
result = model.get_weights()

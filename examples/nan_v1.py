"""Softmax regression as a TensorFlow 1 graph, with a cross-entropy that takes log(0) after a few steps.

Run it with the exception filter "TensorFlow: NaN or Inf" on, or with `tf-dap run --nan`.
"""

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()

features = tf.placeholder(tf.float32, [None, 3], name="features")
labels = tf.placeholder(tf.float32, [None, 3], name="labels")
weights = tf.Variable(tf.zeros([3, 3]), name="weights")
probabilities = tf.nn.softmax(tf.matmul(features, weights))
logs = tf.log(probabilities)  # the fault: tf.nn.log_softmax of the logits would stay finite
loss = -tf.reduce_sum(labels * logs)
train = tf.train.AdamOptimizer(1.0).minimize(loss)

rng = np.random.default_rng(0)
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for step in range(12):
        answers = np.eye(3)[np.arange(9) % 3]
        batch = {features: 60 * answers + rng.normal(size=answers.shape), labels: answers}
        print(f"step {step} loss {sess.run([loss, train], batch)[0]:.4f}")

import tensorflow as tf

w = tf.Variable([[0.5], [-0.3]])
steps = tf.Variable(0)


@tf.function
def predict(x, weights):
    hidden = x @ weights
    if tf.reduce_sum(hidden) > 0:
        hidden = tf.tanh(hidden)
    for _ in tf.range(2):
        hidden = hidden * 0.9
    return hidden


@tf.function
def train(x, y, weights, counter):
    before = weights + 0.0
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((predict(x, weights) - y) ** 2)
    gradient = tape.gradient(loss, weights)
    weights.assign_sub(0.5 * gradient)
    after = weights + 0.0
    if loss > 0.1:
        counter.assign_add(1)
    return loss


x, y = tf.constant([[1.0, 2.0], [3.0, -1.0]]), tf.constant([[0.2], [-0.7]])
result = [train(x, y, w, steps) for _ in range(3)]
with tf.GradientTape() as outer:
    with tf.GradientTape() as inner:
        out = predict(x, w) ** 2
    slope = inner.gradient(out, w)
result += [slope, outer.gradient(slope, w), steps]

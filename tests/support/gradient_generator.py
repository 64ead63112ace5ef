"""Writes random training steps, with branches, loops and nested functions. Names often share one tensor."""

import random

NAMES = ("a", "b", "c")
_EXPRESSIONS = (
    "tf.tanh({0}) * w",
    "{0} * 0.5 + {1}",
    "tf.sin({0} * {1})",
    "{0}",
    "tf.identity({0})",
    "tf.nn.softmax({0}) + u",
    "{0} - tf.reduce_mean({1})",
    "tf.stop_gradient({0}) * tf.cos({1})",
    "tf.gather({0}, [2, 0, 0])",
    "tf.where({0} > 0.1, {1}, w)",
)


def source(seed):
    rng, helpers = random.Random(seed), []

    def block(depth, indent):
        return [line for _ in range(rng.randint(1, 3)) for line in statement(depth, indent)]

    def statement(depth, indent):
        kind, names = rng.random() if depth < 2 else 1, rng.choices(NAMES, k=3)
        if kind < 0.2:
            test = f"{indent}if tf.reduce_sum({names[0]}) > {rng.uniform(-1, 2):.2f}:"
            otherwise = [f"{indent}else:", *block(depth + 1, indent + "    ")] if rng.random() < 0.5 else []
            return [test, *block(depth + 1, indent + "    "), *otherwise]
        if kind < 0.35:
            return [f"{indent}for _ in tf.range({rng.randint(1, 3)}):", *block(depth + 1, indent + "    ")]
        if kind < 0.55:
            body, name = block(depth + 1, "    "), f"helper{len(helpers)}"
            decorator = rng.choice(["", "@tf.function\n", "@tf.function\n"])
            helpers.append("\n".join([f"{decorator}def {name}(a, b, c):", *body, "    return a, b, c"]))
            return [f"{indent}{', '.join(rng.sample(NAMES, 3))} = {name}({', '.join(names)})"]
        return [f"{indent}{names[2]} = {rng.choice(_EXPRESSIONS).format(*names)}"]

    body = block(0, " " * 8) + block(0, " " * 8)
    lines = [
        "import tensorflow as tf",
        "w, u = tf.Variable([0.5, -1.0, 1.5]), tf.Variable([0.1, 0.2, -0.3])",
        *helpers,
        f"@tf.function(jit_compile={rng.random() < 0.3})",
        "def step(x):",
        f"    with tf.GradientTape(persistent={rng.random() < 0.2}) as tape:",
        "        a, b, c = x * w, x + u, w * u",
        *body,
        "        loss = tf.reduce_sum(a * b + tf.sin(c))",
        "    return loss, tape.gradient(loss, [w, u], unconnected_gradients='zero')  # @gradient",
        "result = step(tf.constant([0.3, -0.7, 1.1]))",
    ]
    return "\n".join([*lines, ""])

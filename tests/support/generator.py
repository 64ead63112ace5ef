"""Writes random graph programs from a seed."""

import random

_NAMES = ["a", "b", "c"]


def source(seed):
    return _Writer(random.Random(seed)).program()


class _Writer:
    def __init__(self, rng):
        self._rng = rng
        self._callable = []
        self._serial = 0

    def program(self):
        lines = ["import tensorflow as tf", "w = tf.Variable(0.5)"]
        for name in ("helper", "inner", "main"):
            lines += ["@tf.function"] * (name != "helper") + [f"def {name}(a, b, w):", "    c = a - b"]
            lines += _indented([*self._block(2, None, True), f"return {self._expression()}"])
            self._callable.append(name)
        calls = ", ".join(f"main(tf.constant({self._number()}), tf.constant({self._number()}), w)" for _ in range(2))
        return "\n".join([*lines, f"result = [{calls}, w + 0.0]", ""])

    def _number(self):
        return round(self._rng.uniform(-2, 2), 2)

    def _expression(self):
        x, y = self._rng.choices(_NAMES, k=2)
        return self._rng.choice([f"tf.sin({x}) + {y} * 0.5", f"tf.tanh({x} * {y}) + 0.3", f"{x} * 0.7 - w"])

    def _condition(self):
        simple = [f"{name} > {self._number() / 2 + 0.0017:.4f}" for name in self._rng.sample(_NAMES, 2)]
        return self._rng.choice([simple[0], simple[0], " and ".join(simple), f"not {simple[0]} or {simple[1]}"])

    def _block(self, depth, loop, may_return):
        return [line for _ in range(self._rng.randint(1, 3)) for line in self._statement(depth, loop, may_return)]

    def _statement(self, depth, loop, may_return):
        """`loop` is the kind of the innermost loop; only a graph loop can be left on a tensor condition."""
        rng, target = self._rng, self._rng.choice(_NAMES)
        self._serial += 1
        n = self._serial
        kinds = ["assign", "assign", "scratch", "update", "gradient"] + ["call"] * bool(self._callable)
        kinds += ["if", "if else", "while", "for", "python for"] * (depth > 0)
        kinds += ["break", "continue"] * (loop == "graph") + ["return"] * may_return
        match rng.choice(kinds):
            case "assign":
                return [f"{target} = {self._expression()}"]
            case "scratch":
                return [f"scratch = {self._expression()}"]
            case "update":
                return [f"w.assign_add(0.1 * tf.cos({target}))"]
            case "gradient":
                taped = ["with tf.GradientTape() as tape:", f"    loss{n} = tf.sin(w * {target})"]
                return [*taped, f"{target} = tape.gradient(loss{n}, w)"]
            case "call":
                return [f"{target} = {rng.choice(self._callable)}({rng.choice(_NAMES)}, {rng.choice(_NAMES)}, w)"]
            case "if":
                return [f"if {self._condition()}:", *_indented(self._block(depth - 1, loop, False))]
            case "if else":
                first, second = (_indented(self._block(depth - 1, loop, False)) for _ in range(2))
                return [f"if {self._condition()}:", *first, "else:", *second]
            case "while":
                body = _indented([f"i{n} += 1", *self._block(depth - 1, "graph", False)])
                return [f"i{n} = tf.constant(0)", f"while i{n} < {rng.randint(0, 3)}:", *body]
            case "for":
                return [
                    f"for j{n} in tf.range({rng.randint(1, 3)}):",
                    *_indented(self._block(depth - 1, "graph", False)),
                ]
            case "python for":
                return [f"for k{n} in range(2):", *_indented(self._block(depth - 1, "python", False))]
            case "return":
                return [f"if {self._condition()}:", f"    return {self._expression()}"]
            case leave:
                return [f"if {self._condition()}:", f"    {leave}"]


def _indented(lines):
    return [f"    {line}" for line in lines]

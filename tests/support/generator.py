"""Writes random graph programs from a seed."""

import random
from typing import NamedTuple

_NAMES = ["a", "b", "c"]
_REWRITABLE = [  # each gives other bits, or worse, once the optimizer or XLA is kept from fusing its two lines
    ("tf.nn.softmax(tf.stack([{x}, {y} + 150.0]))", "tf.math.log({t})[0] * 0.01"),
    ("{x} * {x}", "({t} - {y}) * 0.3"),
    ("1.0 + tf.square({x}) * 1e-9", "tf.math.log({t}) * 1e8"),
    ("tf.exp(tf.tanh({x}) * 1e-9)", "({t} - 1.0) * 1e9"),
    ("{x} + {y}", "({t} + a + b) / 3.0"),
    ("tf.sin({x}) * 1.7", "{t} * 0.3"),
]
_DRAWS = [
    "tf.random.uniform([])",
    "tf.random.normal([]) * 0.3",
    "tf.cast(tf.random.uniform([], 0, 3, tf.int32), tf.float32) * 0.4",
    "tf.random.shuffle(tf.stack([a, b, c]))[0]",
]


class Features(NamedTuple):
    """What a program may hold beyond control flow, calls, variables and gradients."""

    jit: frozenset = frozenset()  # the names of the functions that XLA compiles
    rewrites: bool = False
    draws: bool = False
    effects: bool = False  # locks, prints and an iterator

    @classmethod
    def drawn(cls, rng):
        jit = rng.choice([(), (), ("inner",), ("inner", "main")])
        return cls(frozenset(jit), rng.random() < 0.8, rng.random() < 0.4, rng.random() < 0.4)


def source(seed, features=Features()):  # noqa: B008
    return _Writer(random.Random(seed), features).program()


class _Writer:
    def __init__(self, rng, features):
        self._rng = rng
        self._features = features
        self._callable = []
        self._serial = 0
        self._may_have_effects = False

    def program(self):
        features, lines = self._features, ["import tensorflow as tf", "w = tf.Variable(0.5)"]
        lines += ["tf.random.set_seed(3)"] * features.draws
        lines += ["section, items = tf.CriticalSection(), iter(tf.data.Dataset.range(10**9))"] * features.effects
        for name in ("helper", "inner", "main"):
            self._may_have_effects = name not in features.jit and not (name == "helper" and features.jit)
            decorator = "@tf.function" + "(jit_compile=True)" * (name in features.jit)
            lines += [decorator] * (name != "helper") + [f"def {name}(a, b, w):", "    c = a - b"]
            lines += _indented([*self._block(2, None, True), f"out = {self._expression()}", "return out"])
            self._callable.append(name)
        calls = ", ".join(f"main(tf.constant({self._number()}), tf.constant({self._number()}), w)" for _ in range(2))
        return "\n".join([*lines, f"result = [{calls}, w + 0.0]", ""])

    def _number(self):
        return round(self._rng.uniform(-2, 2), 2)

    def _expression(self):
        x, y = self._rng.choices(_NAMES, k=2)
        return self._rng.choice([f"tf.sin({x}) + {y} * 0.5", f"tf.tanh({x} * {y}) + 0.3", f"{x} * 0.7 - w"])

    def _in_order(self):
        """Passes that run in parallel race for their draws, so that two plain runs can differ."""
        return ["tf.autograph.experimental.set_loop_options(parallel_iterations=1)"] * self._features.draws

    def _condition(self):
        simple = [f"{name} > {self._number() / 2 + 0.0017:.4f}" for name in self._rng.sample(_NAMES, 2)]
        return self._rng.choice([simple[0], simple[0], " and ".join(simple), f"not {simple[0]} or {simple[1]}"])

    def _block(self, depth, loop, may_return):
        return [line for _ in range(self._rng.randint(1, 3)) for line in self._statement(depth, loop, may_return)]

    def _statement(self, depth, loop, may_return):
        """`loop` is the kind of the innermost loop; only a graph loop can be left on a tensor condition."""
        rng, features, target = self._rng, self._features, self._rng.choice(_NAMES)
        self._serial += 1
        n = self._serial
        kinds = ["assign", "assign", "scratch", "update", "gradient"] + ["call"] * bool(self._callable)
        kinds += ["if", "if else", "while", "for", "python for"] * (depth > 0)
        kinds += ["break", "continue"] * (loop == "graph") + ["return"] * may_return
        kinds += ["rewritable"] * 3 * features.rewrites
        if self._may_have_effects:
            kinds += ["draw"] * 2 * features.draws + ["lock", "print", "next"] * features.effects
        match rng.choice(kinds):
            case "assign":
                return [f"{target} = {self._expression()}"]
            case "scratch":
                return [f"scratch = {self._expression()}"]
            case "rewritable":
                first, second = (
                    text.format(x=rng.choice(_NAMES), y=rng.choice(_NAMES), t=f"t{n}")
                    for text in rng.choice(_REWRITABLE)
                )
                between = ['tf.print("", end="")'] * (
                    features.effects and self._may_have_effects and rng.random() < 0.3
                )
                return [f"t{n} = {first}", *between, f"{target} = tf.tanh({second})"]
            case "draw":
                return [f"{target} = tf.sin({target} + {rng.choice(_DRAWS)})"]
            case "lock":
                body = [f"step = 0.1 * tf.cos({target})", "return w.assign_add(step) + 0.0"]
                return [f"def locked{n}():", *_indented(body), f"{target} = section.execute(locked{n})"]
            case "print":
                return [f'tf.print({target}, output_stream="file:///dev/null")']
            case "next":
                return [f"{target} = tf.sin({target} + tf.cast(next(items), tf.float32))"]
            case "update":
                return [f"w.assign_add(0.1 * tf.cos({target}))"]
            case "gradient":
                taped = ["with tf.GradientTape() as tape:", f"    loss{n} = tf.sin(w * {target})"]
                return [*taped, f"{target} = tape.gradient(loss{n}, w)"]
            case "call":
                call = f"{rng.choice(self._callable)}({rng.choice(_NAMES)}, {rng.choice(_NAMES)}, w)"
                # In a block with effects, the order of a sum's terms can differ. See docs/limits.md.
                is_summed = features.rewrites and n % 2 and (depth == 2 or not (features.draws or features.effects))
                return [f"{target} = (a + {call} + b + c) * 0.3" if is_summed else f"{target} = {call}"]
            case "if":
                return [f"if {self._condition()}:", *_indented(self._block(depth - 1, loop, False))]
            case "if else":
                first, second = (_indented(self._block(depth - 1, loop, False)) for _ in range(2))
                return [f"if {self._condition()}:", *first, "else:", *second]
            case "while":
                body = _indented([*self._in_order(), f"i{n} += 1", *self._block(depth - 1, "graph", False)])
                return [f"i{n} = tf.constant(0)", f"while i{n} < {rng.randint(0, 3)}:", *body]
            case "for":
                return [
                    f"for j{n} in tf.range({rng.randint(1, 3)}):",
                    *_indented([*self._in_order(), *self._block(depth - 1, "graph", False)]),
                ]
            case "python for":
                return [f"for k{n} in range(2):", *_indented(self._block(depth - 1, "python", False))]
            case "return":
                return [f"if {self._condition()}:", f"    return {self._expression()}"]
            case leave:
                return [f"if {self._condition()}:", f"    {leave}"]


def _indented(lines):
    return [f"    {line}" for line in lines]

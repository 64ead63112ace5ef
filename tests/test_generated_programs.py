"""Random programs with nested control flow, calls, variables and gradients."""

import os
import random

import pytest

from support import generator
from support.compare import assert_debugs_like_eager_code, function_lines

SEEDS = range(int(os.environ.get("TF_DAP_TEST_PROGRAMS", "12")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program_debugs_like_eager_code(session, stock, program, seed):
    written = program(generator.source(seed), imports="")
    lines = function_lines(written)
    if seed % 2:  # with only some lines armed, the rest runs compiled
        lines = sorted({lines[-1], *random.Random(seed).sample(lines, len(lines) // 4)} | {_first_of_main(written)})
    assert_debugs_like_eager_code(session, stock, written, lines)


def _first_of_main(written):
    return written.lines.index("def main(a, b, w):") + 2

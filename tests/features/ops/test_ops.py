"""The ops behind a line: the Ops scope, the disassembly, steps by instruction and the console helpers."""

import re

import pytest

from support.client import RequestFailed

SOURCE = """
    embeddings = tf.Variable([1.0, 2.0], name="embeddings")
    again = tf.Variable([1.0, 2.0], name="embeddings_1", trainable=False)  # @again

    @tf.function
    def inner(t):
        return tf.negative(t, name="flip")  # @inner

    @tf.function
    def run(x):
        logs = tf.reduce_max(tf.math.log(x * embeddings, name="logs"))  # @first
        y = tf.reduce_sum(tf.square(x, name="squares"), keepdims=True, name="total")  # @line
        z = inner(y)  # @call
        return logs, z, tf.random.uniform([], name="draw")  # @last

    result = run(tf.constant([0.0, 3.0]))[1:]
"""


def opened(session, reference, *path):
    rows = session.children(reference)
    for name in path:
        rows = session.children(rows[name]["variablesReference"])
    return {name: row["value"] for name, row in rows.items()}


def test_the_ops_scope_shows_unnamed_intermediates_and_follows_edges(session, program):
    session.start(program(SOURCE), "line", "last")
    ops = session.scopes()["Ops"]
    assert opened(session, ops) == {"squares": "Square", "total": "Sum"}
    total = opened(session, ops, "total")
    assert (total["input 0"], total["output 0"], total["device"]) == (
        "float32[2] [0.0, 9.0]",
        "float32[1] [9.0]",
        "CPU:0",
    )
    assert opened(session, ops, "total", "attributes")["keep_dims"] == "True"
    assert opened(session, ops, "total", "input 0")["producer"] == "Square squares"
    assert opened(session, ops, "total", "input 0", "producer", "input 0", "consumers") == {
        "mul": "Mul",
        "squares": "Square",
    }
    session.go()
    ahead = opened(session, session.scopes()["Ops"], "draw/RandomUniform")["output 0"]
    assert float(ahead.removeprefix("float32[] ")) == pytest.approx(session.finish()["result"][1])


def current_instruction(session):
    pointer = session.frames()[0]["instructionPointerReference"]
    rows = session.request("disassemble", memoryReference=pointer, instructionOffset=-50, instructionCount=100)
    assert len(rows["instructions"]) == 100
    row = rows["instructions"][50]
    assert row["address"] == pointer
    return row["instruction"].partition("(")[0], session.program.name_of(row.get("line"))


def test_a_step_by_instruction_runs_one_op(session, program):
    session.start(program(SOURCE), "line")
    seen = [current_instruction(session)]
    for how in ("next", "next", "stepIn"):
        session.request(how, threadId=session.thread_id, granularity="instruction")
        assert session.wait() == current_instruction(session)[1]
        seen.append(current_instruction(session))
    assert seen == [
        ("squares = Square", "line"),
        ("total = Sum", "line"),
        ("PartitionedCall = PartitionedCall", "call"),
        ("flip = Neg", "inner"),
    ]
    assert session.value("t") == [9]
    with pytest.raises(RequestFailed, match="Cannot disassemble"):
        session.request("disassemble", memoryReference="nonsense", instructionCount=1)
    assert session.go("stepOut") == "call"
    assert session.finish()["result"][0] == [-9]


def test_ops_without_source_are_under_no_line(session, program):
    library = """
        def scale(t):
            return tf.square(t)  # @own

        composed = eval("lambda t: scale(tf.nn.softmax(scale(tf.nn.relu(t))))")  # which has no source
        tf.function(composed, autograph=False)(tf.ones([1, 2]))
    """
    session.start(program(library), "own")
    assert current_instruction(session)[1] == "own"
    pointer = session.frames()[0]["instructionPointerReference"]
    rows = session.request("disassemble", memoryReference=pointer, instructionOffset=-20, instructionCount=40)
    under, line = [], None
    for row in rows["instructions"]:
        line = row.get("line", line)  # as a client reads it
        if op := re.search(r"= (\w+)\(", row["instruction"]):
            under.append((op[1], session.program.name_of(line)))
    assert under == [("Relu", 0), ("Square", "own"), ("Softmax", 0), ("Square", "own"), ("Identity", 0)]
    assert [row["instruction"] for row in rows["instructions"] if row.get("line") == 0] == ["; no source line"] * 3


def test_console_helpers_cover_tfdbgs_commands(shared_sessions, program):
    session = shared_sessions(env={"TF_DAP_TEST": "no variables of other programs"})
    many = "import tensorflow as tf\nothers = [tf.Variable(0) for _ in range(250)]\n"
    written = program(SOURCE, imports=many)
    session.start(written, "inner")
    assert session.value("list(tfd.tensors(op='S*'))") == ["squares:0", "total:0"]
    assert session.value("list(tfd.tensors('sq*'))") == ["squares:0"]
    assert session.value("list(tfd.tensors(where=tfd.has_inf_or_nan))") == ["logs:0"]
    assert session.value("tfd.tensor('mul'), dict(tfd.feeds())") == [[0, 6], {"x:0": [0, 3]}]
    assert "Square" in session.text("tfd.node('squares')", "repl")
    assert session.text("tfd.inputs('total', depth=2)", "repl").split()[:4] == ["squares:0", "Square", "x:0", "passed"]
    assert session.text("tfd.consumers('squares')", "repl") == "total  Sum"
    assert f"program.py:{written.marks['first']}" in session.text("tfd.source('logs')", "repl")
    row = next(row for row in session.text("tfd.variables()", "repl").splitlines() if row.startswith("embeddings_1"))
    assert " ".join(row.split()[2:]) == f"not trainable program.py:{written.marks['again']} a duplicate of embeddings?"
    with pytest.raises(RequestFailed, match="Similar: squares"):
        session.text("tfd.tensor('square')", "watch")

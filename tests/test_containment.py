"""A fault of ours gives one warning and a correct, undebugged run."""

import pytest


@pytest.mark.parametrize(
    ("module", "method"),
    [("record.camera", "Camera.take"), ("walk.plan", "Plan._last_needs"), ("shadow.stage", "Stage.reached")],
)
def test_an_injected_fault_never_reaches_the_program(session, program, module, method):
    faulty = program(f"""
        import tf_dap.{module} as module

        def fail(*args):
            raise KeyError("{method}")

        count = tf.Variable(0)

        @tf.function
        def run(x):
            count.assign_add(1)
            return x * 2  # @line

        original, module.{method} = module.{method}, fail
        try:
            result = [run(tf.constant(1)), run(tf.constant(2)), count]
        finally:
            module.{method} = original
    """)
    assert session.start(faulty, "line") is None
    assert session.finish()["result"] == [2, 4, 2]
    assert session.output("console").count("Internal error") == 1
    session.forget()

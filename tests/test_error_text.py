import keras
import pytest
import tensorflow as tf
import tf_keras

from tf_dap import error_text


@pytest.mark.parametrize("package", [keras, tf_keras], ids=lambda package: package.__name__)
@pytest.mark.parametrize("call", [lambda f: f(), lambda f: tf.function(f)()], ids=["eager", "traced"])
def test_the_original_words_come_out_of_nested_layers(package, call):
    class Failing(package.layers.Layer):
        def call(self, x):
            raise ValueError("the real cause")

    class Outer(package.layers.Layer):
        def call(self, x):
            return inner(x)

    inner, outer = Failing(), Outer()
    with pytest.raises(ValueError, match="Exception encountered") as caught:
        call(lambda: outer(tf.ones(1)))
    assert error_text.innermost(caught.value).removeprefix("ValueError: ") == "the real cause"

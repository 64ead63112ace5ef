"""Every private TensorFlow name that tf-dap uses. Import `required` first: it checks them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import tensorflow as tf

Tensors: TypeAlias = Sequence["tf.Tensor"]

"""Every private TensorFlow name that tf-dap uses. Import `required` first: it checks them."""

from collections.abc import Sequence
from typing import Any

Tensors = Sequence[Any]

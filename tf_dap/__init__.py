"""A debugger for TensorFlow graphs. The public surface is listed in docs/reference.md."""

__version__ = "0.1.0"

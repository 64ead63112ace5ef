"""The Debug Adapter Protocol server. It stands in front of debugpy's and never imports TensorFlow."""

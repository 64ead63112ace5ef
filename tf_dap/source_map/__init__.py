"""The map between graph nodes and source lines: plain data that holds no TensorFlow graph."""

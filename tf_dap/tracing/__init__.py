"""Writes the source map while TensorFlow builds a graph. The user's graph is never changed.

The way from a line of Python to an event in the map:

1. tracers.py gets the calls, lines and returns of the thread that traces a function.
2. code_index.py tells which of the user's functions a frame stands for. For code that AutoGraph has generated it asks
   converted.py, and for the statements of a file it asks source.py.
3. recorder.py keeps a `TracedCall` for each running function, and writes an event for each statement.
4. snapshotter.py takes snapshots of the line's names, and object_log.py samples the objects that they lead to.

Three kinds of lines get their events in another way: the lines of a TensorFlow 1 graph (graph_lines.py), the lines that
wire a Keras Functional model (functional.py), and the lines that construct a layer, a loss, a metric or an optimizer
(constructions.py and keras_lines.py). gradients.py and layers.py note which ops belong to a backward pass and to a
layer's call.

The recorder has nothing to do with the recordings that a user saves, which are in `features/recordings/`.
"""

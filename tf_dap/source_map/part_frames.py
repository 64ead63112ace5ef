"""The names in the frame of a Keras part's line. `tracing/part_names.py` gives them their values."""

OF_LAYER = frozenset({"layer", "inputs", "outputs"})
MAIN = OF_LAYER | {"y_true", "y_pred", "loss"}
"""An expression with one of these is meant for the graph, even if the program has a global of that name."""
ALL = (
    MAIN
    | {"model", "loss_fn", "metric", "optimizer", "sample_weight", "gradients", "variables", "weights"}
    | {"kernel", "bias", "recurrent_kernel", "embeddings", "gamma", "beta", "moving_mean", "moving_variance"}
)
"""The last are the weights of the usual layers. Any other weight is there by its name too."""

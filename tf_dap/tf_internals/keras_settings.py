"""What a Keras loss computes, and how fast an optimizer learns."""

from __future__ import annotations

from typing import Any

_KERAS = ("keras.", "tf_keras.")


def builtin_names_of(loss: object) -> tuple[str, ...]:
    """The name of the built-in function that a loss computes, such as "mean_squared_error". A user's loss has none."""
    function = getattr(loss, "fn", None)
    is_builtin = all(str(getattr(each, "__module__", "")).startswith(_KERAS) for each in (function, type(loss)))
    name = getattr(function, "__name__", None)
    return (name,) if is_builtin and name else ()


def option_of(loss: object, name: str) -> object:
    """An option of a built-in loss, such as `from_logits`, or None."""
    return getattr(loss, "_fn_kwargs", {}).get(name)


def reads_past_activation(loss: object, predictions: Any) -> bool:
    """Whether a cross-entropy leaves the probabilities aside, and takes the logits that they were made from."""
    if not any(name.endswith("crossentropy") for name in builtin_names_of(loss)):
        return False
    op_type = getattr(getattr(predictions, "op", None), "type", None)
    return hasattr(predictions, "_keras_logits") or (
        op_type in ("Softmax", "Sigmoid") and not option_of(loss, "from_logits")
    )


def learning_rate_of(optimizer: Any) -> float | None:
    """The rate of the next step. None for a legacy optimizer with a schedule, which gives no number."""
    try:
        return float(optimizer.learning_rate)
    except (AttributeError, TypeError, ValueError):
        return None


def is_loss_scale(variable_name: str) -> bool:
    """Whether this is the variable by which Keras 3's LossScaleOptimizer divides every gradient."""
    return variable_name.endswith("dynamic_scale")

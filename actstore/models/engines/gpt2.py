"""What the GPT-2 engine serves. Its forward pass is in gpt2_forward.py, so that this file needs no torch."""

from actstore.hooks import HEAD_OUTPUTS, HIDDEN_UNITS, SITES
from actstore.models.model import GPT2_ACTIVATIONS, Model


def served_hooks(model: Model) -> dict[str, int]:
    if not model.is_plain_gpt2 or model.config["activation_function"] not in GPT2_ACTIVATIONS:
        return {}
    widths = dict.fromkeys([*(f"hook_{site}" for site in SITES), HEAD_OUTPUTS], model.width)
    widths[HIDDEN_UNITS] = model.hidden_units
    return {f"blocks.{layer}.{end}": width for layer in range(model.layers) for end, width in widths.items()}

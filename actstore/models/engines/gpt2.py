"""What the GPT-2 engine serves. Its forward pass is in gpt2_forward.py, so that this file needs no torch."""

from actstore.models.model import GPT2_ACTIVATIONS, Model


def served_hooks(model: Model) -> dict[str, int]:
    if not model.is_plain_gpt2 or model.config["activation_function"] not in GPT2_ACTIVATIONS:
        return {}
    return model.family_hooks

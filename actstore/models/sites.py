"""The hooks that a model gives without TransformerLens. For GPT-2, finding them needs no torch."""

from actstore.errors import UsageError
from actstore.hooks import HEAD_OUTPUTS, HIDDEN_UNITS, SITES
from actstore.models.model import GPT2_ACTIVATIONS, Model
from actstore.models.quantisation import widening_settings


def served_hooks(model: Model) -> dict[str, int]:
    """Return the widths of the hooks that need no TransformerLens. A model that has none is refused."""
    if model.is_encoder_decoder:
        raise UsageError(
            f"{model.name} is an encoder-decoder model, whose decoder reads a second text, and actstore runs one. "
            "Choose a decoder, such as GPT-2 or Llama, or an encoder, such as BERT."
        )
    if served := gpt2_hooks(model):
        return served
    from actstore.models.anatomy import anatomy_of
    from actstore.models.loading import config_of

    widening_settings(model)  # so that a driver, which loads no weights, refuses what its workers would
    anatomy = anatomy_of(config_of(model))
    if anatomy.fault:
        raise UsageError(
            f"actstore cannot find the residual stream of {model.name}: {anatomy.fault}. Choose another model, or "
            "compute the activations yourself and store them with `actstore import`."
        )
    return {hook: tap.width for hook, tap in anatomy.taps.items()}


def gpt2_hooks(model: Model) -> dict[str, int]:
    """Return those that the GPT-2 engine serves, if it runs this model."""
    if not model.is_plain_gpt2 or model.config["activation_function"] not in GPT2_ACTIVATIONS:
        return {}
    widths = dict.fromkeys([*(f"hook_{site}" for site in SITES), HEAD_OUTPUTS], model.width)
    widths[HIDDEN_UNITS] = model.hidden_units
    return {f"blocks.{layer}.{end}": width for layer in range(model.layers) for end, width in widths.items()}

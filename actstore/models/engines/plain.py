"""The plain engine: a Hugging Face model as its authors run it, on whole sequences of one length at a time.

It assumes nothing about how the model mixes tokens, so it is right for encoders and for families that nobody listed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from actstore.errors import UsageError
from actstore.hooks import LOSS
from actstore.models.engines.protocol import Pass, Take
from actstore.models.engines.tapping import TappedModel
from actstore.models.families import BLOCK_TAPS, MASKED_ENCODERS
from actstore.models.loading import blocks_of, skeleton_of
from actstore.models.losses import padded_losses
from actstore.models.model import Model
from actstore.models.packing import length_batches, padded
from actstore.stats import Integers


def served_hooks(model: Model) -> dict[str, int]:
    """The input and the output of each block, if the model has a list of blocks and one residual stream."""
    if model.family:
        return model.family_hooks
    has_streams = any((model.config.get(name) or 1) > 1 for name in ("altup_num_inputs", "hc_mult"))
    if has_streams or blocks_of(skeleton_of(model)) is None:
        return {}
    return {f"blocks.{layer}.{end}": model.width for layer in range(model.layers) for end in BLOCK_TAPS}


class PlainEngine:
    may_cut = False
    warning: str | None = None

    def __init__(self, tapped: TappedModel) -> None:
        self.device = tapped.device
        self.budget = 8192 if self.device.type == "cuda" else 1024
        self._tapped = tapped
        self._pads = tapped.model.is_encoder and tapped.model.config["model_type"] in MASKED_ENCODERS

    @classmethod
    def load(cls, model: Model, hooks: Sequence[str], precision: str, device: torch.device) -> "PlainEngine":
        return cls(TappedModel(model, hooks, precision, device))

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        return length_batches(sequences, self.budget, self._pads)

    def prepare(self, sequences: Sequence[Integers], last_only: bool) -> Pass:
        tapped = self._tapped
        tokens, mask, rows = (torch.from_numpy(array).to(self.device) for array in padded(sequences, last_only))

        def run(take: Take) -> None:
            def take_rows(hook: str, values: Tensor) -> None:
                if values.shape[:-1] != tokens.shape:
                    raise UsageError(
                        f"{hook} of {tapped.model.name} is not one vector per token, so it cannot be stored. "
                        "Remove the dataset, and choose other hooks or another model."
                    )
                take(hook, values.flatten(0, 1).index_select(0, rows))

            module = tapped.whole if tapped.has_loss else tapped.body
            with torch.autocast(self.device.type, torch.bfloat16, enabled=tapped.dtype == torch.bfloat16):
                output = tapped.run(module, take_rows, input_ids=tokens, attention_mask=mask, use_cache=False)
            if tapped.has_loss:
                take_rows(LOSS, padded_losses(output.logits, tokens))

        return run

"""The plain engine: a Hugging Face model's own forward pass, with a row of the batch for each sequence.

It assumes nothing about how the model mixes tokens, so it is right for encoders and for recurrent layers.
"""

import functools
from collections.abc import Sequence

from actstore.models.devices import upload
from actstore.models.engines.protocol import Pass, Take
from actstore.models.packing import apart_by_length, length_batches, padded
from actstore.models.tapping import TappedModel
from actstore.stats import Integers


class PlainEngine:
    warning: str | None = None

    def __init__(self, tapped: TappedModel, *, pads: bool = False, is_causal: bool = False) -> None:
        """Unless it `pads`, only sequences of one length share a batch. A causal model needs no mask."""
        self.device = tapped.device
        self.budget = 8192 if self.device.type == "cuda" else 1024
        self.may_cut = is_causal and not tapped.model.rope_switches
        self._tapped = tapped
        self._pads = pads
        self._masks = not is_causal

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        batches = functools.partial(length_batches, budget=self.budget, pads=self._pads)
        return apart_by_length(batches, sequences, self._tapped.model.rope_switches)

    def prepare(self, sequences: Sequence[Integers], last_only: bool) -> Pass:
        tapped = self._tapped
        tokens, mask, rows = (upload(array, self.device) for array in padded(sequences, last_only))
        inputs = {"input_ids": tokens, "attention_mask": mask} if self._masks else {"input_ids": tokens}

        def run(take: Take) -> None:
            tapped.run_rows(lambda hook, values: take(hook, values, rows), **inputs)

        return run

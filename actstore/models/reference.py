"""What the unchanged Hugging Face model gives for a few short sequences. Every engine is held against it."""

import numpy as np
import torch
from torch import Tensor

from actstore.hooks import LOSS
from actstore.models.devices import upload
from actstore.models.tapping import TappedModel
from actstore.models.tuning import trial_sequences

ValuesByHook = dict[str, list[Tensor]]  # by hook, for each sequence

_NUDGE = 2.0**-20  # some units of float32's last place
_ROUNDINGS = 30  # how many times as far as the nudge moved a row an engine may be off
_LEAST_TOLERANCE = 2e-5


class Reference:
    """Three sequences of one length, of which two share a prefix, and their rows.

    The first is run twice, once with its input nudged, which shows how much the model magnifies its own rounding.
    """

    def __init__(self, tapped: TappedModel) -> None:
        self.sequences = trial_sequences(tapped.model)
        tokens = upload(np.stack([*self.sequences, self.sequences[0]]), tapped.device)
        rows: ValuesByHook = {}

        def take(hook: str, values: Tensor) -> None:
            rows[hook] = list(values.float().cpu().clone().unflatten(0, tokens.shape))

        with tapped.changing_input(_nudged):
            tapped.run_rows(take, input_ids=tokens, attention_mask=torch.ones_like(tokens))
        self.rows = {hook: some[:-1] for hook, some in rows.items()}
        self.tolerances = {
            hook: max(_ROUNDINGS * float(_errors(hook, some[-1], some[0]).max()), _LEAST_TOLERANCE)
            for hook, some in rows.items()
        }

    def errors(self, hook: str, rows: ValuesByHook) -> Tensor:
        """Return each row's relative error. A sequence may have been cut short, if the model is causal."""
        expected = [theirs[: len(ours)] for ours, theirs in zip(rows[hook], self.rows[hook], strict=True)]
        return _errors(hook, torch.cat(rows[hook]), torch.cat(expected))

    def agrees_at(self, hook: str, rows: ValuesByHook) -> bool:
        if hook not in rows or rows[hook][0].shape[1] != self.rows[hook][0].shape[1]:
            return False
        return bool(self.errors(hook, rows).max() <= self.tolerances[hook])

    def agrees(self, rows: ValuesByHook) -> bool:
        return all(self.agrees_at(hook, rows) for hook in self.rows)


def _nudged(values: Tensor) -> Tensor:
    """Change the last sequence of a batch in its last digits."""
    wave = torch.arange(values.shape[-1], device=values.device).sin()
    return torch.cat([values[:-1], values[-1:] * (1 + _NUDGE * wave)])


def _errors(hook: str, ours: Tensor, theirs: Tensor) -> Tensor:
    """Each row's distance, relative to its length. A row that the unchanged model cannot compute counts as right."""
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1 if hook == LOSS else 1e-12)
    return torch.where(theirs.isfinite().all(dim=1), errors, 0)

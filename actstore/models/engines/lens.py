"""The general engine: any hook of any model that TransformerLens runs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from actstore.models.devices import product_dtype
from actstore.models.lens import bridge_on, load_bridge, run_with_hooks
from actstore.models.model import Model
from actstore.stats import Integers


def probe_hooks(model: Model) -> tuple[dict[str, int], set[str]]:
    """The width of each hook that gives one vector a token, and the names of the other hooks.

    Two runs of different shapes tell them apart, since a count of heads can pass for a length in one.
    """
    bridge = load_bridge(model, model.weights)
    device = next(bridge.parameters()).device
    runs = []
    for shape in ((2, 3), (3, 4)):
        with torch.no_grad():
            _, cache = bridge.run_with_cache(torch.zeros(shape, dtype=torch.long, device=device))
        runs.append(
            {
                hook: values[0, 0].numel()
                for hook, values in cache.items()
                if values.is_floating_point() and values.shape[:2] == shape
            }
        )
    widths = {hook: width for hook, width in runs[0].items() if runs[1].get(hook) == width}
    return widths, set(cache.keys()) - set(widths)


class LensEngine:
    def __init__(self, model: Model, hooks: Sequence[str], precision: str, device: torch.device) -> None:
        self.device = device
        self.budget = 8192 if device.type == "cuda" else 1024
        self._bridge = bridge_on(model, device)
        self._hooks = list(hooks)
        self._dtype = product_dtype(precision, device)

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        """By length, so that there is little padding."""
        batches: list[list[int]] = []
        for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
            if not batches or (len(batches[-1]) + 1) * len(sequences[batches[-1][0]]) > self.budget:
                batches.append([])
            batches[-1].append(index)
        return batches

    def forward(self, sequences: Sequence[Integers], last_only: bool) -> Iterator[tuple[str, Tensor]]:
        tokens = pad_sequence([torch.tensor(ids, dtype=torch.long) for ids in sequences], batch_first=True)
        # The mask comes from the lengths: GPT-2's padding id is also its BOS, and may stand in a text.
        lengths, positions = torch.tensor([[len(ids)] for ids in sequences]), torch.arange(tokens.shape[1])
        real = (positions < lengths).to(self.device)
        kept = (positions == lengths - 1).to(self.device) if last_only else real
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            taken = run_with_hooks(self._bridge, tokens.to(self.device), real, self._hooks)
        for hook in self._hooks:
            values = taken.pop(hook)[kept]
            yield hook, values.reshape(len(values), -1)

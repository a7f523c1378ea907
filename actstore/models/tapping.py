"""A Hugging Face model that hands over its values at chosen hooks, and stops after the deepest."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from actstore.hooks import LOSS, layer_of
from actstore.models.anatomy import taps_of
from actstore.models.loading import config_of, load_lean
from actstore.models.losses import padded_losses
from actstore.models.model import Model
from actstore.models.structure import body_of
from actstore.models.taps import Change, Tap

# Gives a context for one pass, from the model and that pass's inputs
Around = Callable[[Any, Mapping[str, Tensor]], contextlib.AbstractContextManager[None]]


class AllTaken(Exception):
    """Ends a forward pass once the deepest hook has been seen."""


class TappedModel:
    def __init__(
        self,
        model: Model,
        hooks: Sequence[str],
        dtype: torch.dtype,
        device: torch.device,
        around: Around = lambda *_: contextlib.nullcontext(),
    ) -> None:
        self._around = around
        self.model = model
        self.dtype = dtype
        self.device = device
        self.has_loss = LOSS in hooks
        wanted = [hook for hook in hooks if hook != LOSS]
        taps = taps_of(config_of(model))
        self._taps = {hook: taps[hook] for hook in wanted}
        depth = model.layers if self.has_loss else 1 + max(layer_of(hook) or 0 for hook in wanted)
        self.whole, self.blocks = load_lean(model, depth, self.has_loss, dtype, device)
        self.body = body_of(self.whole)

    def changing_input(self, change: Change) -> RemovableHandle:
        """Change the first block's input, within a `with` block."""
        return Tap("", "input", self.model.width).attach(self.blocks[0], change)

    def run_rows(self, take: Callable[[str, Tensor], None], **inputs: Tensor) -> None:
        """Run a batch that has a row for each sequence, and hand over the loss too if it is wanted."""
        output = self.run(self.whole if self.has_loss else self.body, take, **inputs)
        if self.has_loss:
            take(LOSS, padded_losses(output.logits, inputs["input_ids"]).flatten(0, 1))

    def run(self, module: Any, take: Callable[[str, Tensor], None], **inputs: Any) -> Any:
        """Call `whole` or `body`, and hand over a row for each token. The output is computed only for the loss."""
        left = set(self._taps)
        shape = inputs["input_ids"].shape

        def seen(hook: str, values: Tensor) -> None:
            if hook not in left:
                raise ValueError(f"its forward pass reaches {hook} more than once")
            width = self._taps[hook].width
            if values.shape not in ((*shape, width), (shape.numel(), width)):
                raise ValueError(f"its {hook} is not one vector for each token")
            take(hook, values.flatten(0, -2))
            left.remove(hook)
            if not left and not self.has_loss:
                raise AllTaken

        with contextlib.ExitStack() as handles, contextlib.suppress(AllTaken):
            handles.enter_context(self._around(self.whole, inputs))  # first, so that the taps see its changes
            for hook, tap in self._taps.items():
                handles.enter_context(tap.attach(self.blocks[layer_of(hook) or 0], functools.partial(seen, hook)))
            output = module(**inputs, use_cache=False)
            if left:
                raise ValueError(f"its forward pass never reaches {min(left)}")
            return output
        return None

"""The general engine: any hook of any model that TransformerLens runs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from actstore.models.devices import full_float32, upload
from actstore.models.engines.protocol import Pass, Take
from actstore.models.engines.steered import under
from actstore.models.lens import boot_bridge, bridge_on, load_bridge, run_with_hooks
from actstore.models.loading import loading
from actstore.models.meta_tensors import HollowTensors
from actstore.models.model import Model
from actstore.models.packing import apart_by_length, length_batches, padded
from actstore.models.steering.interventions import Intervention
from actstore.models.tuning import trial_sequences
from actstore.stats import Integers


def probe_hooks(model: Model) -> tuple[dict[str, int], set[str]]:
    """The width of each hook that gives one vector per token, and the names of the other hooks."""
    from transformer_lens.model_bridge import TransformerBridge  # noqa: F401  # so that its own tensors are not hollow

    try:
        with HollowTensors():  # type: ignore[no-untyped-call]
            return _probe(boot_bridge(model, load_weights=False))
    except Exception:  # a model that cannot be built without its weights. Any other fault shows again here.
        with loading(model):
            return _probe(load_bridge(model, model.version))


def _probe(bridge: Any) -> tuple[dict[str, int], set[str]]:
    """Two runs of different shapes tell the hooks apart, since a count of heads can pass for a length in one."""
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
    """Padding is never masked: a row of a mask that hides every key gives NaN in bfloat16.

    A decoder is padded on the right, where causality hides it. An encoder gets one length at a time. float16 would
    need the range and the checks that only the other engines have, so this one takes float32 for it.
    """

    warning: str | None = None

    def __init__(
        self,
        model: Model,
        hooks: Sequence[str],
        dtype: torch.dtype,
        device: torch.device,
        intervention: Intervention | None = None,
    ) -> None:
        self.device = device
        self.budget = 8192 if device.type == "cuda" else 1024
        self._model = model
        self._hooks = list(hooks)
        self._bridge = bridge_on(model, device, [*hooks, *(intervention.hooks if intervention else ())])
        self._intervention = intervention
        self._dtype = dtype
        self._pads = self._is_causal() and not model.is_encoder  # the trial also refuses what does not fit the model
        self.may_cut = self._pads and not model.rope_switches

    def _run(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        with under(self._intervention, self._bridge, {"input_ids": tokens}):
            return run_with_hooks(self._bridge, tokens, self._hooks)

    def _is_causal(self) -> bool:
        tokens = upload(trial_sequences(self._model)[0][None], self.device)
        half = max(tokens.shape[1] // 2, 1)
        with full_float32():
            whole, start = map(self._run, (tokens, tokens[:, :half]))
        return all((whole[hook][:, :half] - start[hook]).norm() <= 1e-4 * start[hook].norm() for hook in self._hooks)

    def batches(self, sequences: Sequence[Integers]) -> list[list[int]]:
        batches = functools.partial(length_batches, budget=self.budget, pads=self._pads)
        return apart_by_length(batches, sequences, self._model.rope_switches)

    def prepare(self, sequences: Sequence[Integers], last_only: bool) -> Pass:
        tokens, _, rows = (upload(array, self.device) for array in padded(sequences, last_only))

        def run(take: Take) -> None:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                taken = self._run(tokens)
            for hook in self._hooks:
                take(hook, taken.pop(hook).reshape(tokens.numel(), -1), rows)

        return run

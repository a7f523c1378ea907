"""A model in TransformerLens, with its raw weights."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from actstore.errors import UsageError
from actstore.hooks import LOSS, describe_hooks, in_order, site_of
from actstore.models.devices import choose_device, fitting, full_float32, upload
from actstore.models.loading import load_whole, loading
from actstore.models.losses import padded_losses
from actstore.models.model import Model
from actstore.models.reference import Reference
from actstore.models.sites import served_hooks
from actstore.models.tapping import AllTaken, TappedModel
from actstore.stats import Floats


@functools.lru_cache(maxsize=1)
def load_bridge(model: Model, version: str) -> Any:
    """The model in TransformerLens, in float32. `version` is the model's, since a folder may be saved over."""
    return boot_bridge(model, hf_model=load_whole(model) if model.adapter or model.quantisation else None)


def boot_bridge(model: Model, **options: Any) -> Any:
    from transformer_lens.model_bridge import TransformerBridge  # ten seconds

    # It is given only token ids. Loading a multimodal model's processor, it would run `pip install torchvision`, which
    # can replace torch.
    only_ids = mock.patch.multiple(
        "transformer_lens.model_bridge.sources.transformers.source",
        load_modality_processor=lambda *_: None,
        skip_tokenizer_for_modality=lambda _: True,
    )
    with loading(model), only_ids:
        folder = str(model.checkpoint)
        return TransformerBridge.boot_transformers(folder, device="cpu", dtype=torch.float32, **options).eval()


def bridge_on(model: Model, device: torch.device, hooks: Iterable[str] = ()) -> Any:
    """Return the bridge, if it agrees with the unchanged model on the last block's output and on these hooks."""
    served = served_hooks(model)
    last = in_order(hook for hook in served if site_of(hook) == "resid_post")[-1]
    compared = (last, *in_order(hook for hook in hooks if hook != last and (hook in served or hook == LOSS)))
    reference = _reference(model, model.version, compared)
    with fitting(model, device):
        bridge = load_bridge(model, model.version).to(device, print_details=False)
        present = [hook for hook in compared if hook in bridge.hook_dict or hook == LOSS]
        with loading(model), full_float32():
            taken = run_with_hooks(bridge, upload(np.stack(reference.sequences), device), present)
    rows = {hook: list(values.flatten(2).cpu()) for hook, values in taken.items()}
    differing = [hook for hook in compared if not reference.agrees_at(hook, rows)]
    if last in differing:
        raise UsageError(
            f"This needs TransformerLens, whose run of {model.name} does not agree with Hugging Face's. Keep to the "
            f"hooks that need none: {describe_hooks(served)}."
        )
    if differing:
        raise UsageError(
            f"Some of these hooks need TransformerLens, which does not give {describe_hooks(differing)} of "
            f"{model.name} as Hugging Face does. Use that in a command of its own."
        )
    return bridge


@functools.lru_cache(maxsize=1)
def _reference(model: Model, version: str, hooks: tuple[str, ...]) -> Reference:
    """Taken on the CPU, from a model that is let go before the bridge is loaded."""
    tapped = TappedModel(model, hooks, torch.float32, torch.device("cpu"))
    with loading(model), full_float32():
        return Reference(tapped)


@contextlib.contextmanager
def hooked(bridge: Any, functions: Mapping[str, Callable[[Tensor], Tensor | None]]) -> Iterator[None]:
    """Call each function on its hook's values, and go on with what it returns. None is left behind afterwards."""

    def as_torch_hook(function: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor | None]:
        return lambda module, inputs, output: function(output)

    points = bridge.hook_dict
    with contextlib.ExitStack() as handles:
        for hook, function in functions.items():
            handles.enter_context(points[hook].register_forward_hook(as_torch_hook(function)))
        yield


def run_with_hooks(bridge: Any, tokens: Tensor, hooks: Sequence[str]) -> dict[str, Tensor]:
    """The hooks' values for a batch, shaped as in TransformerLens. Nothing deeper is computed."""
    taken: dict[str, Tensor] = {}

    def take(values: Tensor, hook: Any, name: str) -> None:
        taken[name] = values.clone()  # the model may go on to change it in place
        if len(taken) == len(hooks):
            raise AllTaken

    with contextlib.suppress(AllTaken), torch.no_grad():
        functions = [(name, functools.partial(take, name=name)) for name in hooks if name != LOSS]
        logits = bridge.run_with_hooks(tokens, fwd_hooks=functions, attention_mask=torch.ones_like(tokens))
        taken[LOSS] = padded_losses(logits, tokens)
    return taken


def run_alone(model: Model, ids: Sequence[int], hooks: Sequence[str], device: str) -> dict[str, Floats]:
    """The hooks' values for one sequence, without the batch dimension."""
    chosen = choose_device(device)
    bridge = bridge_on(model, chosen)
    if lacking := [hook for hook in hooks if hook not in bridge.hook_dict]:
        raise UsageError(f"{model.name} has no {lacking[0]} in TransformerLens. Choose another model.")
    tokens = torch.tensor([ids], device=chosen)
    with full_float32():
        taken = run_with_hooks(bridge, tokens, hooks)
    return {hook: taken[hook][0].double().cpu().numpy() for hook in hooks}


def attention_patterns(model: Model, ids: Sequence[int], layers: Iterable[int], device: str) -> dict[int, Floats]:
    """For each layer, the (head, query, key) weights of one sequence."""
    hooks = {layer: f"blocks.{layer}.attn.hook_pattern" for layer in layers}
    taken = run_alone(model, ids, list(hooks.values()), device)
    return {layer: taken[hook] for layer, hook in hooks.items()}

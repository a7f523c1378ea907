"""Replacing a model's norms, MLPs and attention by faster layers, as far as a traced trial shows them to be the same.

A module is replaced only if it did nothing but what our layer does, and if that layer gives its values. The first
condition matters, since a short trial cannot show a clamp that it never reaches or a scale for late positions.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actstore.errors import UsageError
from actstore.models.layers.attention import Heads, Scoring, attending
from actstore.models.layers.linear import Linear
from actstore.models.layers.mlp import ACTIVATIONS, Mlp
from actstore.models.layers.norms import Norm
from actstore.models.layers.self_attention import SelfAttention
from actstore.models.layers.weights import Experts
from actstore.models.model import Model
from actstore.models.tracing import HANDING_ON, ModuleCall, first_tensor
from actstore.stats import Integers

_NORMALISING = HANDING_ON | {"pow", "mean", "add", "radd", "sub", "rsqrt", "mul", "layer_norm", "rms_norm"}
_GATING = HANDING_ON | {"mul", "chunk"}
_TURNING = HANDING_ON | {"transpose", "unsqueeze", "getitem", "cat", "stack", "neg", "mul", "add", "repeat_interleave"}
_TOLERANCE = 1e-4  # of a row's length, between two ways to compute it in float32


@dataclass(frozen=True)
class Attended:
    """What a model's attention module gave the packed attention in the trial, and what it got."""

    query: Tensor
    key: Tensor
    value: Tensor
    scoring: Scoring  # its dtype is the one that this layer can afford
    mixed: Tensor

    @property
    def heads(self) -> Heads:
        return Heads.of(self.query, self.key, self.value)


def trial_sequences(model: Model) -> list[Integers]:
    """Three sequences of one length. All start with the BOS, whose values are the largest, and two share a prefix."""
    ids = np.random.default_rng(0).integers(model.vocabulary_size, size=(3, 12))
    with contextlib.suppress(UsageError):
        ids[:, 0] = model.bos
    ids[1, :9] = ids[0, :9]
    return list(ids[:, : min(model.context, *model.rope_switches, 12)])


def speed_up(trace: ModuleCall, attended: Mapping[nn.Module, Attended]) -> None:
    """Change the traced model, so that it multiplies in the type that it was loaded for."""
    calls = {call.module: call for call in trace.walk() if call is not trace}
    norms = {module: norm for module, call in calls.items() if (norm := _as_norm(call))}

    def norm_before(call: ModuleCall) -> Norm | None:
        makers = [] if call.input is None else call.input.origin.returned_by
        return next((norms[maker.module] for maker in makers if maker.module in norms), None)

    for module, norm in norms.items():
        trace.module.set_submodule(calls[module].path, norm)
    replaced: set[nn.Module] = set()
    for module, call in calls.items():
        if module in replaced:
            continue
        layer: nn.Module | None = None
        if isinstance(module, Linear):
            before = norm_before(call)
            module.speed_up(input_fits=before is not None and module.arithmetic.holds(before.largest_output()))
        elif isinstance(module, Experts):
            module.speed_up()
        elif module in attended:
            if layer := _as_self_attention(call, attended[module], norms):
                layer.speed_up(norm_before(call), attended[module].scoring.dtype)
        elif layer := _as_mlp(call):
            layer.speed_up(norm_before(call))
        if layer is not None:
            trace.module.set_submodule(call.path, layer)
            replaced.update(module.modules())
            for child in call.children:
                if isinstance(child.module, Linear) and child.module not in layer.children():
                    child.module.release()


def _is_close(ours: Any, theirs: Any) -> bool:
    """Rows that are not numbers in the original are left out: the trial has some on purpose."""
    ours, theirs = first_tensor(ours), first_tensor(theirs)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return False
    lengths = theirs.norm(dim=-1)
    return bool((((ours - theirs).norm(dim=-1) <= _TOLERANCE * lengths) | lengths.isnan()).all())


def _takes_one_tensor(call: ModuleCall) -> bool:
    return len(call.args) == 1 and not call.kwargs and isinstance(call.output, Tensor)


def _as_norm(call: ModuleCall) -> Norm | None:
    """The gain is read from the module's answers, since Gemma's norms add 1 to their weights."""
    module = call.module
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(epsilon, float) or call.children or not _takes_one_tensor(call):
        return None
    if not call.operations <= _NORMALISING:
        return None
    x = call.args[0]
    if type(module) is nn.LayerNorm and module.weight is not None and module.weight.ndim == 1:
        return Norm(module.weight.data, None if module.bias is None else module.bias.data, epsilon, centres=True)
    if any(weight.shape != x.shape[-1:] for weight in module.parameters()):
        return None
    shape = (1,) * (x.ndim - 1) + (-1,)
    gain = module(x.new_full(x.shape[-1:], 2.0**20).view(shape)).flatten()
    norm = Norm(gain, None, epsilon, centres=False)
    wave = torch.arange(len(gain), dtype=x.dtype, device=x.device).sin().add(0.3).view(shape)
    return norm if all(_is_close(norm(size * wave), module(size * wave)) for size in (1, epsilon**0.5)) else None


def _parts(call: ModuleCall) -> tuple[list[ModuleCall], list[ModuleCall]]:
    """A module's linear layers, and its other children that do anything, in the order of their calls."""
    children = [child for child in call.children if not isinstance(child.module, nn.Dropout | nn.Identity)]
    linears = [child for child in children if isinstance(child.module, Linear)]
    return linears, [child for child in children if child not in linears]


def _layers(calls: list[ModuleCall]) -> list[Linear]:
    return [call.module for call in calls if isinstance(call.module, Linear)]


def _read_one_input(call: ModuleCall, linears: list[ModuleCall]) -> bool:
    return call.input is not None and all(x.input is not None and x.input.origin is call.input.origin for x in linears)


def _as_mlp(call: ModuleCall) -> Mlp | None:
    linears, others = _parts(call)
    if len(linears) not in (2, 3) or len(others) != 1 or not _takes_one_tensor(call):
        return None
    *ups, down = _layers(linears)
    if not call.operations <= _GATING or not _read_one_input(call, linears[:-1]) or others[0].children:
        return None
    if list(others[0].module.parameters()) or not _takes_one_tensor(others[0]):
        return None
    probe = torch.cat([torch.linspace(-6, 6, 49), torch.tensor([-1e4, 1e4])]).to(call.args[0].device)
    answers = others[0].module(probe.clone())
    same = (name for name, ours in ACTIVATIONS.items() if torch.allclose(ours(probe.clone()), answers, 1e-5, 1e-6))
    if (activation := next(same, None)) is None:
        return None
    if call.result is None or linears[-1].result is None or call.result.origin is not linears[-1].result.origin:
        return None
    halves = torch.cat([linear.output for linear in linears[:-1]], dim=-1).split(down.in_features, dim=-1)
    if len(halves) > 2 or halves[-1].shape[-1] != down.in_features:
        return None
    hidden = ACTIVATIONS[activation](halves[0].flatten(0, -2)).view_as(halves[0])
    if not _is_close(hidden if len(halves) == 1 else hidden * halves[1], linears[-1].args):
        return None
    return Mlp(Linear.joining(ups), activation, down, linears[-1].path.rpartition(".")[2])


def _as_self_attention(call: ModuleCall, attended: Attended, norms: Mapping[nn.Module, Norm]) -> SelfAttention | None:
    linears, others = _parts(call)
    rope = call.kwargs.get("position_embeddings")
    if len(linears) not in (2, 4) or call.args or "hidden_states" not in call.kwargs or call.output is None:
        return None
    if not call.operations <= _TURNING or not _read_one_input(call, linears[:-1]):
        return None
    if len(others) not in (0, 2) or any(other.module not in norms for other in others):
        return None
    *projections, out = _layers(linears)
    heads, width = attended.heads, attended.heads.width
    turned = (heads.queries + heads.keys) * width
    if sum(layer.out_features for layer in projections) != turned + heads.keys * width:
        return None
    pairs = rope[0].shape[-1] // 2 if isinstance(rope, tuple) and 2 <= rope[0].shape[-1] <= width else 0
    unchanged = torch.arange(width, device=attended.key.device)
    halves = torch.cat([unchanged[: 2 * pairs].view(2, -1).T.flatten(), unchanged[2 * pairs :]]) if pairs else unchanged
    # RoPE pairs the two halves of a head, or neighbouring coordinates, or this layer has none.
    for turned_pairs, order in [(pairs, halves), (pairs, unchanged), (0, unchanged)]:
        rows = torch.arange(turned + heads.keys * width, device=order.device)
        rows[:turned] = rows[:turned].view(-1, width)[:, order].flatten()
        own_norms = [norms[other.module] for other in others]
        if any(len(norm.gain) % width for norm in own_norms):
            return None
        layer = SelfAttention(
            Linear.joining(projections, rows),
            out,
            heads,
            dataclasses.replace(attended.scoring, dtype=torch.float32),
            turned_pairs=turned_pairs,
            norms=[norm.reordered(rows[: len(norm.gain)]) for norm in own_norms],
            out_name=linears[-1].path.rpartition(".")[2],
        )
        if _attends_alike(layer, call, attended, order):
            return layer
    return None


def _attends_alike(layer: SelfAttention, call: ModuleCall, attended: Attended, order: Tensor) -> bool:
    """Queries, keys and values are compared, since attention can hide a difference or magnify rounding."""
    expected = (attended.query[:, :, order], attended.key[:, :, order], attended.value)
    verdicts: list[bool] = []

    def compare(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        verdicts.extend(map(_is_close, (query, key, value), expected))
        return attended.mixed

    with attending(compare):
        output = layer(**call.kwargs)
    return all(verdicts) and _is_close(output, call.output)

"""Where each site lies among a model's modules. It is read from a traced pass, so no family needs to be listed.

A block adds the outputs of its branches to the residual stream. The first branch is its attention, or whatever mixes
tokens in its place, and the second is its MLP.
"""

import copy
import itertools
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.utils import _pytree as trees
from transformers.pytorch_utils import Conv1D

from actstore.hooks import HEAD_OUTPUTS, HIDDEN_UNITS, OWN_INPUT, hook_name
from actstore.models.meta_tensors import HollowTensors
from actstore.models.structure import blocks_of, body_of, config_for, language_model_class, quietly
from actstore.models.taps import Tap
from actstore.models.tracing import ModuleCall, Value, traced

_TRIAL_SHAPE = (2, 7)
_ADDING = {"add", "iadd", "radd"}
_SCALING = {"mul", "imul", "rmul"}
_ATTENDING = {"softmax", "scaled_dot_product_attention"}
_ROUTING = {"topk", "sort"}


@dataclass(frozen=True)
class Anatomy:
    taps: dict[str, Tap]  # by hook
    breaks: tuple[int, ...] = ()  # the blocks whose input is not shown to be the output of the block before
    reserved_positions: int = 0  # RoBERTa counts its positions from past the padding's id
    fault: str | None = None  # why it has no taps, as a clause


_known: dict[str, Anatomy] = {}


def anatomy_of(config: Any) -> Anatomy:
    """Return what a traced pass shows of a model with this configuration. It needs no weights."""
    key = config.to_json_string(use_diff=False)
    if key not in _known:
        _known[key] = _examined(config)
    return _known[key]


def taps_of(config: Any) -> dict[str, Tap]:
    """Return a model's taps, with a block's input under both its names where it has one of its own."""
    taps = anatomy_of(config).taps
    return taps | {hook.replace(OWN_INPUT, "resid_pre"): tap for hook, tap in taps.items()}


def _examined(config: Any) -> Anatomy:
    """The pass runs on a twin whose large tensors take no memory."""
    text = config.get_text_config()
    reserved = 0
    try:
        with quietly(), torch.no_grad(), torch.device("cpu"), HollowTensors():  # type: ignore[no-untyped-call]
            model_class = language_model_class(config)
            how = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
            twin = model_class._from_config(copy.deepcopy(config_for(model_class, config)), **how).eval()
            if (blocks := blocks_of(twin)) is None:
                return Anatomy(
                    {}, fault=f"its {text.num_hidden_layers} layers are not a list of blocks that each run once"
                )
            body = body_of(twin)
            reserved = _reserved_positions(body)
            with traced(blocks) as trace:
                body(input_ids=torch.full(_TRIAL_SHAPE, 3), use_cache=False)
    except Exception:  # each architecture that cannot run so fails in a way of its own. Its real weights may yet run.
        layers = range(text.num_hidden_layers)
        return Anatomy(_stream_taps(layers, layers[1:], text.hidden_size), tuple(layers[1:]), reserved)
    calls = [call for call in trace.children if call.path.isdigit()]
    if fault := _fault(trace, calls, text.hidden_size):
        return Anatomy({}, fault=fault)
    by_layer = {int(call.path): call for call in calls}  # Mllama skips its blocks for images
    later = range(1, text.num_hidden_layers)
    breaks = tuple(layer for layer in later if not _follows(by_layer.get(layer), by_layer.get(layer - 1)))
    inner = {f"blocks.{call.path}.{end}": tap for call in calls for end, tap in _block_taps(call)}
    return Anatomy(_stream_taps(by_layer, breaks, text.hidden_size) | inner, breaks, reserved)


def _stream_taps(layers: Iterable[int], breaks: Container[int], width: int) -> dict[str, Tap]:
    taps = {}
    for layer in layers:
        taps[hook_name(layer, OWN_INPUT if layer in breaks else "resid_pre")] = Tap("", "input", width)
        taps[hook_name(layer, "resid_post")] = Tap("", "output", width)
    return taps


def _reserved_positions(body: nn.Module) -> int:
    tables: Any = (part for name, part in body.named_modules() if name.endswith("position_embeddings"))
    return next((table.padding_idx + 1 for table in tables if getattr(table, "padding_idx", None) is not None), 0)


def _fault(trace: ModuleCall, calls: list[ModuleCall], width: int) -> str | None:
    """Return why these calls are not those of blocks that pass on a residual stream, if they are not."""
    layers = [int(call.path) for call in calls]
    if not layers or layers != sorted(set(layers)):
        return "its forward pass does not call each of its blocks once"
    sums = [{term.origin for term in value.inputs} for value in trace.values if value.operation in _ADDING]
    for call in calls:
        if call.input is None or call.result is None:
            return "its blocks do not take and give a tensor"
        if shapes := {call.input.shape, call.result.shape} - {(*_TRIAL_SHAPE, width)}:
            count, length = _TRIAL_SHAPE
            return (
                f"its blocks do not pass on one vector for each token, but give {count} texts of {length} tokens the "
                f"shape {min(shapes)}"
            )
        if {call.input.origin, call.result.origin} in sums:
            return "it adds to its residual stream outside any block"
    if any(_streams_between(*pair, width) > 1 for pair in itertools.pairwise(calls)):
        return "its blocks pass on several streams"
    return None


def _streams_between(before: ModuleCall, block: ModuleCall, width: int) -> int:
    """Return how many tensors with a vector for each token a block takes from the one before. Reformer's take two."""
    given = {id(leaf) for leaf in trees.tree_leaves((block.args, block.kwargs))}
    streams = (
        leaf for leaf in trees.tree_leaves(before.output) if getattr(leaf, "shape", ()) == (*_TRIAL_SHAPE, width)
    )
    return len(given.intersection(map(id, streams)))


def _follows(block: ModuleCall | None, before: ModuleCall | None) -> bool:
    """Whether a block reads the output of the one before. Gemma 4 takes a slice of it, which is all of it."""
    if block is None or before is None or before.result is None or block.input is None:
        return False
    given = block.input.origin
    if given.operation == "getitem" and len(given.inputs) == 1:
        given = given.inputs[0].origin
    return given is before.result.origin


def _block_taps(block: ModuleCall) -> Iterator[tuple[str, Tap]]:
    """Each site's tap, by the end of the hook's name."""
    additions = _additions(block)
    if len(additions) == 1 and len(additions[0][1]) == 2:  # the branches are summed before they are added
        (attention, mlp) = additions[0][1]
        middle = None
    elif len(additions) >= 2 and len(additions[0][1]) == 1:
        middle, (attention,) = additions[0]
        mlp = additions[1][1][0] if len(additions[1][1]) == 1 else Value(())  # a sum is no module's output
    else:
        return
    if middle and block.input and block.input.origin not in [term.origin for term in middle.inputs]:
        middle = None  # it is not resid_pre plus attn_out, as after the norm in RWKV's first block
    attention_module, mlp_module = (_branch_module(block, branch) for branch in (attention, mlp))
    if attention_module is None:
        return
    if len(additions) > 2 and sum(type(call.module) is type(attention_module.module) for call in block.children) > 1:
        return  # a block with several attentions has no one attn_out

    def tap(call: ModuleCall | None, side: Literal["input", "output"], scale: float = 1.0) -> Tap | None:
        if call is None:
            return None
        value = call.input if side == "input" else call.result
        if value is None or math.prod(value.shape[:-1]) != math.prod(_TRIAL_SHAPE):
            return None
        if sum(other.module is call.module for other in block.walk()) > 1:
            return None
        return Tap(call.path.partition(".")[2], side, value.shape[-1], scale)

    taps = {
        "hook_attn_out": tap(*_returned(attention)),
        "hook_mlp_out": tap(*_returned(mlp)),
        "hook_resid_mid": tap(_reader(block, middle), "input") if middle else None,
        HEAD_OUTPUTS: tap(_last_linear(attention), "input") if _does(attention_module, _ATTENDING) else None,
        HIDDEN_UNITS: None if mlp_module is None or _does(mlp_module, _ROUTING) else tap(_last_linear(mlp), "input"),
    }
    yield from ((end, found) for end, found in taps.items() if found)


def _norm_input(value: Value) -> Value | None:
    """What a norm made this value from, if a norm made it."""
    norms = (call for call in value.returned_by if "norm" in type(call.module).__name__.lower())
    return next((call.input for call in norms), None)


def _additions(block: ModuleCall) -> list[tuple[Value, list[Value]]]:
    """In order, each sum that is the block's stream, with the branches that it adds."""
    if block.input is None or block.result is None:
        return []
    start = block.input.origin
    additions = []
    stream = block.result
    while stream.origin is not start:
        if stream.operation in _ADDING and len(stream.inputs) == 2:
            earlier, branch = sorted(stream.inputs, key=lambda value: _distance(value, start))
            additions.append((stream, _terms(block, branch)))
            stream = earlier
        elif (before := _stream_before(stream, scaled=not additions)) is not None:
            stream = before
        else:
            return []
    return additions[::-1]


def _stream_before(value: Value, scaled: bool = False) -> Value | None:
    """The stream may pass through a norm, as in BERT. With `scaled`, it may be multiplied, as Gemma 4's is at last."""
    if value.is_handed_on or (scaled and value.operation in _SCALING):
        return _norm_input(value) or value.inputs[0]
    return _norm_input(value)


def _distance(value: Value, start: Value) -> float:
    """How many steps of the stream lead from the block's input to this value. A branch's output is out of reach."""
    if value.origin is start:
        return 0
    if (before := _stream_before(value)) is not None:
        return 1 + _distance(before, start)
    if value.operation in _ADDING and len(value.inputs) == 2:
        return 1 + min(_distance(term, start) for term in value.inputs)
    return math.inf


def _terms(block: ModuleCall, value: Value) -> list[Value]:
    """The branches in a sum that the block itself made, in the order in which they ran."""
    total = value.origin
    if total.operation not in _ADDING or len(total.inputs) != 2 or total not in block.values:
        return [value]
    modules = [_branch_module(block, term) for term in total.inputs]
    if None in modules:
        return [value]
    return [term for _, term in sorted(zip(map(block.children.index, modules), total.inputs, strict=True))]  # type: ignore[arg-type]


def _returned(value: Value) -> tuple[ModuleCall | None, Literal["output"], float]:
    """The outermost module whose output is this value, but for a factor."""
    scale = 1.0
    while True:
        if calls := [call for call in value.returned_by if not isinstance(call.module, nn.Dropout | nn.Identity)]:
            return calls[-1], "output", scale
        if value.operation in _SCALING and len(value.inputs) == 1 and len(value.numbers) == 1:
            scale *= value.numbers[0]
        elif not value.is_handed_on:
            return None, "output", scale
        value = value.inputs[0]


def _last_linear(value: Value) -> ModuleCall | None:
    """The linear layer that a branch ends in, before any norm."""
    while True:
        for call in value.returned_by:
            if isinstance(call.module, nn.Linear | Conv1D):
                return call
        is_scaled = value.operation in _SCALING and len(value.inputs) == 1
        before = value.inputs[0] if is_scaled else _stream_before(value)
        if before is None:
            return None
        value = before


def _branch_module(block: ModuleCall, value: Value) -> ModuleCall | None:
    """The block's child that does a branch's work. A norm after it is not that one."""
    call = _returned(value)[0]
    if call is not None and call.result is not None and (before := _norm_input(call.result)) is not None:
        call = _returned(before)[0] or call
    while call is not None and call.parent is not block:
        call = call.parent
    return call


def _reader(block: ModuleCall, stream: Value) -> ModuleCall | None:
    """The first module within the block that is given the stream in this state."""
    readers = (call for call in block.walk() if call.input is not None and call.input.origin is stream)
    return next(readers, None)


def _does(call: ModuleCall, operations: set[str]) -> bool:
    return any(operations & inner.operations for inner in call.walk())

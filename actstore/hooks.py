"""Hook names: their layers and sites, and how a user's patterns pick among them."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.options import Layers, Names, split_names

SITES = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")  # in the order a block computes them
STREAM_SITES = ("resid_pre", "resid_post")  # the stream between blocks
HEAD_OUTPUTS = "attn.hook_z"  # the end of the name of the hook at each head's output
HIDDEN_UNITS = "mlp.hook_post"  # and of the one at the MLP's hidden units
LOSS = "loss"  # each token's loss is computed and stored like a hook of width 1, but is read as a column

# How the sites of a block start, in the order that it computes them.
_STAGES = ("resid_pre", "ln1", "attn.", "attn_out", "resid_mid", "ln2", "mlp.", "mlp_out", "resid_post")
_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")
_LAYER_RANGE = re.compile(r"(\d{1,4})(?:\s*-\s*(\d{1,4}))?")


def hook_name(layer: int, site: str) -> str:
    return f"blocks.{layer}.hook_{site}"


def layer_of(hook: str) -> int | None:
    """The block that a hook is in; None for the embeddings and the final LayerNorm."""
    match = _BLOCK.fullmatch(hook)
    return int(match[1]) if match else None


def site_of(hook: str) -> str:
    """A hook's name without its block: `resid_post`, `attn.z`."""
    match = _BLOCK.fullmatch(hook)
    return (match[2] if match else hook).replace("hook_", "")


def are_of_stream(hooks: Iterable[str]) -> bool:
    """Whether all these hooks lie between blocks."""
    return all(site_of(hook) in STREAM_SITES for hook in hooks)


def depth_of(hook: str, layers: int) -> float:
    """The share of the model's `layers` blocks that has run at this hook, from 0 to 1."""
    layer, site = layer_of(hook), site_of(hook)
    if layer is None:
        return 1.0 if "final" in site or "unembed" in site else 0.0
    return (layer + {"resid_pre": 0.0, "mlp_out": 1.0, "resid_post": 1.0}.get(site, 0.5)) / layers


def canonical(hook: str) -> str:
    """The one name of a place that has two: a block's input is the output of the block before."""
    layer = layer_of(hook)
    return hook_name(layer - 1, "resid_post") if layer and site_of(hook) == "resid_pre" else hook


def in_order(hooks: Iterable[str]) -> list[str]:
    """Hooks by layer and site, without repeats."""

    def key(hook: str) -> tuple[float, int, str]:
        layer, site = layer_of(hook), site_of(hook)
        outside = float("inf") if depth_of(hook, 1) else -1
        stage = next((number for number, start in enumerate(_STAGES) if site.startswith(start)), len(_STAGES))
        return outside if layer is None else layer, stage, hook

    return sorted(set(hooks), key=key)


def parse_layers(layers: Layers) -> list[int]:
    """'0-3,7', 7 or [0, 7] as a sorted list."""
    items = [layers] if isinstance(layers, str | int) else layers
    found: set[int] = set()
    for item in split_names([str(item) for item in items]) or [""]:
        match = _LAYER_RANGE.fullmatch(item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UsageError(f"{item!r:.80} is not a layer. Layers count from 0: write {flag('layers', '0-3,7')}.")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(found)


def format_layers(layers: Iterable[int]) -> str:
    """[0, 1, 2, 7] as '0-2,7'."""
    present = set(layers)
    starts = sorted(layer for layer in present if layer - 1 not in present)
    ends = sorted(layer for layer in present if layer + 1 not in present)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def _as_option(layers: str) -> str:
    return flag("layers", int(layers) if layers.isdigit() else layers)


def describe_hooks(hooks: Iterable[str]) -> str:
    """Hooks in short: 'resid_pre 0, resid_post 0-11'."""
    layers: dict[str, list[int]] = {}
    for hook in in_order(hooks):
        if (layer := layer_of(hook)) is None:
            layers[hook] = []
        else:
            layers.setdefault(site_of(hook), []).append(layer)
    return listing(f"{site} {format_layers(found)}".strip() for site, found in layers.items())


@dataclass(frozen=True)
class HookMenu:
    """The hooks that a model, a dataset or a vector offers."""

    owner: str  # as a message names it
    hooks: Sequence[str]
    layers: int | None = None  # the model's, if known
    advice: str = "Choose among those."  # the next step when something is missing; may hold {flag}

    def second_names(self) -> list[str]:
        """The other name of each offered hook that has two."""
        names = []
        for hook in self.hooks:
            layer = layer_of(hook)
            if layer is not None and site_of(hook) == "resid_post" and layer + 1 != self.layers:
                names.append(hook_name(layer + 1, "resid_pre"))
            names.append(canonical(hook))
        return [name for name in names if name not in self.hooks]

    def pick(self, patterns: Names | None, layers: Layers | None) -> list[str]:
        """The hooks that match any pattern (a name, a glob, a site or `resid`) at the given layers."""
        wanted = None if layers is None else parse_layers(layers)
        picked: list[str] = []
        for pattern in ["*"] if patterns is None else split_names(patterns) or [""]:
            found = self._match(pattern)
            if not found and self.hooks:
                close = suggestion(pattern, {"resid", *self.hooks, *map(site_of, self.hooks)})
                raise self._missing(f"hook {pattern!r:.200}", flag("hooks", pattern[:200]), close)
            if wanted is not None and found == [pattern] and layer_of(pattern) is None:
                picked += found  # asked for by name, and in no layer
            elif wanted is not None and found == [pattern]:
                if layer_of(pattern) not in wanted:
                    raise UsageError(f"{pattern} is not in {_as_option(format_layers(wanted))}. Drop one of them.")
                picked += found
            elif wanted is not None:
                if absent := format_layers(set(wanted) - set(map(layer_of, found))):
                    of_site = "" if pattern in ("*", "resid") else f" of {pattern}"
                    raise self._missing(f"layer {absent}{of_site}", _as_option(absent))
                picked += [hook for hook in found if layer_of(hook) in wanted]
            else:
                picked += found
        return in_order(picked)

    def _match(self, pattern: str) -> list[str]:
        names = [*self.hooks, *self.second_names()]
        if pattern == "resid":
            return [hook for hook in names if site_of(hook) == "resid_post" or hook == hook_name(0, "resid_pre")]
        if pattern in names:
            return [pattern]
        if of_site := [hook for hook in names if site_of(hook) == pattern.replace("hook_", "")]:
            return of_site
        return fnmatch.filter(self.hooks, pattern) or fnmatch.filter(names, pattern)

    def _missing(self, what: str, option: str, close: str = "") -> UsageError:
        step = close.strip() or self.advice.format(flag=option)
        return UsageError(f"{self.owner} has no {what}: it has {describe_hooks(self.hooks)}. {step}")

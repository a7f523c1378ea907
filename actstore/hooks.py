"""Hook names: their layers and sites, and how a user's patterns pick among them."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.options import Layers, Names, split_names

SITES = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")  # in the order a block computes them
OWN_INPUT = "resid_in"  # what resid_pre is called where it is not the output of the block before, as in RWKV
STREAM_SITES = (OWN_INPUT, "resid_pre", "resid_post")  # the stream between blocks
HEAD_OUTPUTS = "attn.hook_z"  # the end of the name of the hook at each head's output
HIDDEN_UNITS = "mlp.hook_post"  # and of the one at the MLP's hidden units
LOSS = "loss"  # each token's loss is computed and stored like a hook of width 1, but is read as a column

# How the sites of a block start, in the order that it computes them.
_STAGES = (OWN_INPUT, "resid_pre", "ln1", "attn.", "attn_out", "resid_mid", "ln2", "mlp.", "mlp_out", "resid_post")
_QUERY_HEADS = ("n_head", "num_attention_heads", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", *_QUERY_HEADS)
# For each site that has heads, the settings that may count them, as families of models spell those.
_HEAD_SETTINGS = {
    **dict.fromkeys(("attn.z", "attn.q", "attn.rot_q", "attn.result"), _QUERY_HEADS),
    **dict.fromkeys(("attn.k", "attn.v", "attn.rot_k"), _KEY_HEADS),
}
_BLOCK = re.compile(r"blocks\.(\d+)\.(.+)")
_HEAD = re.compile(r"(.+):(\d{1,4}|\*)")
_LAYER_RANGE = re.compile(r"(\d{1,4})(?:\s*-\s*(\d{1,4}))?")


def hook_name(layer: int, site: str) -> str:
    return f"blocks.{layer}.hook_{site}"


def head_of(hook: str) -> int | None:
    """The head that a hook names, as `blocks.3.attn.hook_z:5` does."""
    match = _HEAD.fullmatch(hook)
    return int(match[2]) if match and match[2] != "*" and _BLOCK.match(hook) else None


def stored_hook(hook: str) -> str:
    """A hook's name without its head."""
    return hook if head_of(hook) is None else hook.rpartition(":")[0]


def has_heads(hook: str) -> bool:
    return site_of(hook) in _HEAD_SETTINGS


def heads_at(hook: str, config: Mapping[str, str] | None) -> int:
    """How many heads lie side by side in a hook, by a model record's `config`. It is 0 if that is not known."""
    names = [prefix + name for prefix in ("text_config.", "") for name in _HEAD_SETTINGS.get(site_of(hook), ())]
    return next((int(config[name]) for name in names if config and config.get(name, "").isdigit()), 0)


def layer_of(hook: str) -> int | None:
    """The block that a hook is in; None for the embeddings and the final LayerNorm."""
    match = _BLOCK.fullmatch(hook)
    return int(match[1]) if match else None


def site_of(hook: str) -> str:
    """A hook's name without its block and its head: `resid_post`, `attn.z`."""
    match = _BLOCK.fullmatch(stored_hook(hook))
    return (match[2] if match else hook).replace("hook_", "")


def is_residual(hook: str) -> bool:
    """Whether a hook's rows are the residual stream, between blocks or inside one."""
    return site_of(hook) in (*STREAM_SITES, "resid_mid")


def depth_of(hook: str, layers: int) -> float:
    """The share of the model's `layers` blocks that has run at this hook, from 0 to 1."""
    layer = layer_of(hook)
    site = site_of(hook)
    if layer is None:
        return 1.0 if "final" in site or "unembed" in site else 0.0
    return (layer + {OWN_INPUT: 0.0, "resid_pre": 0.0, "mlp_out": 1.0, "resid_post": 1.0}.get(site, 0.5)) / layers


@functools.lru_cache(maxsize=4096)
def canonical(hook: str) -> str:
    """The one name of a place that has two: a block's input is the output of the block before."""
    layer = layer_of(hook)
    return hook_name(layer - 1, "resid_post") if layer and site_of(hook) == "resid_pre" else hook


def in_order(hooks: Iterable[str]) -> list[str]:
    """Hooks by layer and site, without repeats."""

    def key(hook: str) -> tuple[float, int, str, int]:
        layer = layer_of(hook)
        site = site_of(hook)
        outside = float("inf") if depth_of(hook, 1) else -1
        stage = next((number for number, start in enumerate(_STAGES) if site.startswith(start)), len(_STAGES))
        head = head_of(hook)
        return outside if layer is None else layer, stage, stored_hook(hook), -1 if head is None else head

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


def layers_option(layers: Iterable[int]) -> str:
    """Return the option that picks these layers, for a message."""
    written = format_layers(layers)
    return flag("layers", int(written) if written.isdigit() else written)


def describe_hooks(hooks: Iterable[str]) -> str:
    """Hooks in short: 'resid_pre 0, resid_post 0-11'."""
    heads: dict[str, list[int]] = {}
    layers: dict[tuple[str, str], list[int]] = {}
    for hook in in_order(hooks):
        if (head := head_of(hook)) is None:
            heads[hook] = []
        else:
            heads.setdefault(f"{stored_hook(hook)}:0", []).append(head)
    for hook, some in heads.items():
        which = f"{'heads' if len(some) > 1 else 'head'} {format_layers(some)}" if some else ""
        if (layer := layer_of(hook)) is None:
            layers[hook, which] = []
        else:
            layers.setdefault((site_of(hook), which), []).append(layer)
    return listing(f"{site} {format_layers(found)} {which}".strip() for (site, which), found in layers.items())


@dataclass(frozen=True)
class HookMenu:
    """The hooks that a model, a dataset or a vector offers."""

    owner: str  # as a message names it
    hooks: Sequence[str]
    layers: int | None = None  # the model's, if known
    advice: str = "Choose among those."  # the next step when something is missing; may hold {flag}
    heads: Callable[[str], int] | None = None  # how many heads a hook has, if single ones can be picked from it
    breaks: Sequence[int] | None = None  # the model's blocks whose input is not the output of the block before

    def second_names(self) -> list[str]:
        """The other name of each offered hook that has two."""
        names = []
        breaks = self.breaks or ()
        for hook in self.hooks:
            layer = layer_of(hook)
            if layer is not None and site_of(hook) == "resid_post" and layer + 1 not in (self.layers, *breaks):
                names.append(hook_name(layer + 1, "resid_pre"))
            if layer is not None and site_of(hook) == OWN_INPUT:
                names.append(hook_name(layer, "resid_pre"))
            if layer not in breaks:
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
                    raise UsageError(f"{pattern} is not in {layers_option(wanted)}. Drop one of them.")
                picked += found
            elif wanted is not None:
                if absent := set(wanted).difference(map(layer_of, found)):
                    of_site = "" if pattern in ("*", "resid") else f" of {pattern}"
                    raise self._missing(f"layer {format_layers(absent)}{of_site}", layers_option(absent))
                picked += [hook for hook in found if layer_of(hook) in wanted]
            else:
                picked += found
        own = {hook.replace(OWN_INPUT, "resid_pre"): hook for hook in self.hooks if site_of(hook) == OWN_INPUT}
        return in_order(own.get(hook, hook) for hook in picked)

    def _match(self, pattern: str) -> list[str]:
        names = [*self.hooks, *self.second_names()]
        if pattern == "resid":
            return [hook for hook in names if site_of(hook) == "resid_post" or hook == hook_name(0, "resid_pre")]
        if pattern in names:
            return [pattern]
        if of_heads := _HEAD.fullmatch(pattern):
            return self._match_heads(of_heads[1], of_heads[2])
        if of_site := [hook for hook in names if site_of(hook) == pattern.replace("hook_", "")]:
            return of_site
        return fnmatch.filter(self.hooks, pattern) or fnmatch.filter(names, pattern)

    def _match_heads(self, pattern: str, wanted: str) -> list[str]:
        """Of the heads that are offered as hooks of their own, and of those inside the offered hooks."""
        layers = HookMenu(self.owner, list(dict.fromkeys(map(stored_hook, self.hooks))))._match(pattern)
        found = [hook for hook in self.hooks if head_of(hook) is not None and stored_hook(hook) in layers]
        for hook in layers:
            count = self.heads(hook) if self.heads and hook in self.hooks else 0
            if count and wanted != "*" and int(wanted) >= count:
                raise UsageError(f"{hook} has no head {wanted}. Choose one from 0 to {count - 1}.")
            found += [f"{hook}:{head}" for head in range(count)]
        if layers and not found:
            raise UsageError(
                f"Single heads of {describe_hooks(layers)} cannot be picked from {self.owner}. Store a per-head hook "
                f"whole, as in {flag('hooks', 'attn.z')}, and pick its heads when you read it."
            )
        return [hook for hook in found if wanted == "*" or head_of(hook) == int(wanted)]

    def _missing(self, what: str, option: str, close: str = "") -> UsageError:
        step = close.strip() or self.advice.format(flag=option)
        return UsageError(f"{self.owner} has no {what}: it has {describe_hooks(self.hooks)}. {step}")

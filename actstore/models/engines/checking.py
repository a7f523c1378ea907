"""Choosing an engine for a Hugging Face model by trying it beside the unchanged model. No family is listed."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actstore.errors import UsageError, first_line, flag
from actstore.hooks import LOSS
from actstore.models.devices import full_float32, is_out_of_memory
from actstore.models.engines.packed import PackedEngine
from actstore.models.engines.plain import PlainEngine
from actstore.models.engines.protocol import Engine
from actstore.models.engines.steered import under
from actstore.models.loading import loading
from actstore.models.model import Model
from actstore.models.reference import Reference, ValuesByHook
from actstore.models.steering.interventions import Intervention
from actstore.models.tapping import TappedModel
from actstore.models.tracing import traced
from actstore.models.tuning import speed_up
from actstore.stats import Integers

# Once the products are rounded, this finds a broken kernel. A single row may be far off, as when rounding sends a
# token to another expert, so it holds for three rows in four.
_TUNED_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def checked_engine(
    model: Model, hooks: Sequence[str], dtype: torch.dtype, device: torch.device, intervention: Intervention | None
) -> Engine:
    """Return the fastest engine that agrees here with the unchanged model."""
    around = functools.partial(under, intervention)
    tapped = TappedModel(model, hooks, dtype, device, around)
    with loading(model), full_float32():
        trial = _Comparison(tapped)
        engine = trial.packed_engine() or trial.plain_engine()
        fault = trial.fault_of(engine)
    if fault is None:
        return engine
    del tapped, trial, engine  # a GPU may not hold the model twice
    unchanged = PlainEngine(TappedModel(model, hooks, torch.float32, device, around))
    unchanged.warning = (
        f"The fast engine does not agree with Hugging Face's own run of {model.name}: {fault}. Going on with "
        "Hugging Face's in float32, which gives the right values but is slower."
    )
    return unchanged


class _Comparison:
    """Tries engines on the reference's sequences, cut to different lengths."""

    def __init__(self, tapped: TappedModel) -> None:
        self._tapped = tapped
        self._reference = Reference(tapped)
        pairs = zip(self._reference.sequences, (0, 1, 7), strict=True)
        self._cut = [ids[: max(len(ids) - less, 1)] for ids, less in pairs]

    def packed_engine(self) -> Engine | None:
        """A first sequence of NaN shows any leak from one sequence into the next, however weak it is."""
        tapped = self._tapped
        if tapped.model.is_encoder:
            return None
        engine = PackedEngine(tapped)
        poisoned = (self._cut[0][:2] + 1) % tapped.model.vocabulary_size

        def poison(values: Tensor) -> Tensor:
            return values.index_fill(1, torch.arange(len(poisoned), device=values.device), math.nan)

        try:
            with tapped.changing_input(poison), traced(tapped.whole) as trace:
                rows = _rows(engine, [poisoned, *self._cut])
        except Exception as error:  # each model that cannot be packed fails in a way of its own
            if is_out_of_memory(error):
                raise
            return None
        # An attention that counts its tokens itself, as Llama 4's does, would go wrong only far into a batch.
        counts_tokens = any(call.module in engine.attended and "arange" in call.operations for call in trace.walk())
        if counts_tokens or not self._reference.agrees({hook: some[1:] for hook, some in rows.items()}):
            return None
        speed_up(trace, engine.attended)
        return engine

    def plain_engine(self) -> Engine:
        """It pads if that changes no row: without a mask if the model is causal, and else with one."""
        tapped = self._tapped
        with traced(tapped.whole) as trace:
            engine = PlainEngine(tapped, pads=True, is_causal=True)
            is_causal = not tapped.model.is_encoder and self._reference.agrees(_rows(engine, self._cut))
            if not is_causal and tapped.has_loss and self._looks_ahead():
                raise UsageError(
                    f"In {tapped.model.name}, a token sees the tokens after it, so it does not predict them. Drop "
                    f"{flag('loss', True)}."
                )
            if not is_causal:
                alone = [_rows(PlainEngine(tapped), [ids]) for ids in self._cut]
                self._reference.rows = {hook: [rows[hook][0] for rows in alone] for hook in alone[0]}
                may_pad = self._reference.agrees(_rows(PlainEngine(tapped, pads=True), self._cut))
                engine = PlainEngine(tapped, pads=may_pad)
        speed_up(trace, {})
        return engine

    def _looks_ahead(self) -> bool:
        """Whether the two sequences that share a prefix get different losses in it."""
        first, second = (losses[:4] for losses in self._reference.rows[LOSS][:2])
        return not torch.allclose(first, second, atol=1e-3, equal_nan=True)

    def fault_of(self, engine: Engine) -> str | None:
        """Return what is wrong with the engine as it will run, if anything is."""
        rows: ValuesByHook = {hook: [torch.empty(0)] * len(self._cut) for hook in self._reference.rows}
        try:
            for batch in engine.batches(self._cut):
                for hook, some in _rows(engine, [self._cut[index] for index in batch]).items():
                    for index, values in zip(batch, some, strict=True):
                        rows[hook][index] = values
        except Exception as error:  # whatever a newer transformers, or another GPU, does differently
            if is_out_of_memory(error):
                raise
            return f"it failed with {type(error).__name__} ({first_line(error):.120})"
        for hook, tolerance in self._reference.tolerances.items():
            gap = float(self._reference.errors(hook, rows).quantile(0.75))
            if not gap <= max(tolerance, _TUNED_TOLERANCES[self._tapped.dtype]):
                return f"{hook} differs by {gap:.1%}"
        return None


def _rows(engine: Engine, sequences: Sequence[Integers]) -> ValuesByHook:
    """Run the sequences as one batch."""
    rows: ValuesByHook = {}

    def take(hook: str, values: Tensor, wanted: Tensor | None) -> None:
        chosen = values if wanted is None else values.index_select(0, wanted)
        rows[hook] = list(chosen.float().cpu().split([len(ids) for ids in sequences]))

    engine.prepare([np.asarray(ids) for ids in sequences], False)(take)
    return rows

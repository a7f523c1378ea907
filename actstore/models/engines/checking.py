"""Choosing an engine for a Hugging Face model by trying it beside the unchanged model. No family is listed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actstore.hooks import LOSS
from actstore.models.devices import full_float32
from actstore.models.engines.packed import PackedEngine
from actstore.models.engines.plain import PlainEngine
from actstore.models.engines.protocol import Engine
from actstore.models.engines.tapping import TappedModel
from actstore.models.loading import loading
from actstore.models.model import Model
from actstore.models.taps import Tap
from actstore.models.tracing import traced
from actstore.models.tuning import speed_up, trial_sequences
from actstore.stats import Integers

ValuesByHook = dict[str, list[Tensor]]  # by hook, for each sequence

_NUDGE = 2.0**-20  # some units of float32's last place
_ROUNDINGS = 30  # how many times as far as the nudge moved a row an engine may be off
_LEAST_TOLERANCE = 2e-5
# Once the products are rounded, this finds a broken kernel. A single row may be far off, as when rounding sends a
# token to another expert, so it holds for three rows in four.
_TUNED_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def checked_engine(model: Model, hooks: Sequence[str], dtype: torch.dtype, device: torch.device) -> Engine:
    """Return the fastest engine that agrees here with the unchanged model."""
    tapped = TappedModel(model, hooks, dtype, device)
    with loading(model), full_float32():
        trial = _Comparison(tapped)
        engine = trial.packed_engine() or trial.plain_engine()
        fault = trial.fault_of(engine)
    if fault is None:
        return engine
    del tapped, trial, engine  # a GPU may not hold the model twice
    unchanged = PlainEngine(TappedModel(model, hooks, torch.float32, device))
    unchanged.warning = (
        f"The fast engine does not agree with Hugging Face's own run of {model.name}: {fault}. Going on with "
        "Hugging Face's in float32, which gives the right values but is slower."
    )
    return unchanged


class _Comparison:
    """Three short sequences, of which two share a prefix, and what the unchanged model gives for them.

    The first is run twice, once with its input nudged, which shows how much the model magnifies its own rounding.
    """

    def __init__(self, tapped: TappedModel) -> None:
        self._tapped = tapped
        self._whole = trial_sequences(tapped.model)
        self._cut = [ids[: max(len(ids) - less, 1)] for ids, less in zip(self._whole, (0, 1, 7), strict=True)]
        with self._input_tap.attach(tapped.blocks[0], _nudged):
            rows = _rows(PlainEngine(tapped), [*self._whole, self._whole[0]])
        self._tolerances = {
            hook: max(_ROUNDINGS * float(_errors(hook, some[-1], some[0]).max()), _LEAST_TOLERANCE)
            for hook, some in rows.items()
        }
        self._expected = {
            hook: [values[: len(ids)] for values, ids in zip(some, self._cut, strict=False)]
            for hook, some in rows.items()
        }

    @property
    def _input_tap(self) -> Tap:
        return Tap("", "input", self._tapped.model.width)

    def packed_engine(self) -> Engine | None:
        """A first sequence of NaN shows any leak from one sequence into the next, however weak it is."""
        tapped = self._tapped
        if tapped.model.is_encoder:
            return None
        engine = PackedEngine(tapped)
        poisoned = (self._whole[0][:2] + 1) % tapped.model.vocabulary_size

        def poison(values: Tensor) -> Tensor:
            return values.index_fill(1, torch.arange(len(poisoned), device=values.device), math.nan)

        try:
            with self._input_tap.attach(tapped.blocks[0], poison), traced(tapped.whole) as trace:
                rows = _rows(engine, [poisoned, *self._cut])
        except torch.OutOfMemoryError:
            raise
        except Exception:  # each model that cannot be packed fails in a way of its own
            return None
        # An attention that counts its tokens itself, as Llama 4's does, would go wrong only far into a batch.
        counts_tokens = any(call.module in engine.attended and "arange" in call.operations for call in trace.walk())
        if counts_tokens or not self._agrees({hook: some[1:] for hook, some in rows.items()}):
            return None
        speed_up(trace, engine.attended)
        return engine

    def plain_engine(self) -> Engine:
        """It pads if that changes no row: without a mask if the model is causal, and else with one."""
        tapped = self._tapped
        with traced(tapped.whole) as trace:
            engine = PlainEngine(tapped, pads=True, is_causal=True)
            is_causal = not tapped.model.is_encoder and self._agrees(_rows(engine, self._cut))
            if not is_causal:
                alone = [_rows(PlainEngine(tapped), [ids]) for ids in self._cut]
                self._expected = {hook: [rows[hook][0] for rows in alone] for hook in self._expected}
                engine = PlainEngine(tapped, pads=self._agrees(_rows(PlainEngine(tapped, pads=True), self._cut)))
        speed_up(trace, {})
        return engine

    def _agrees(self, rows: ValuesByHook) -> bool:
        return all(self._errors(hook, rows).max() <= tolerance for hook, tolerance in self._tolerances.items())

    def _errors(self, hook: str, rows: ValuesByHook) -> Tensor:
        return _errors(hook, torch.cat(rows[hook]), torch.cat(self._expected[hook]))

    def fault_of(self, engine: Engine) -> str | None:
        """Return what is wrong with the engine as it will run, if anything is."""
        rows: ValuesByHook = {hook: [torch.empty(0)] * len(self._cut) for hook in self._expected}
        try:
            for batch in engine.batches(self._cut):
                for hook, some in _rows(engine, [self._cut[index] for index in batch]).items():
                    for index, values in zip(batch, some, strict=True):
                        rows[hook][index] = values
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a newer transformers, or another GPU, does differently
            return f"it failed with {type(error).__name__} ({str(error).partition(chr(10))[0]:.120})"
        for hook, tolerance in self._tolerances.items():
            gap = float(self._errors(hook, rows).quantile(0.75))
            if not gap <= max(tolerance, _TUNED_TOLERANCES[self._tapped.dtype]):
                return f"{hook} differs by {gap:.1%}"
        return None


def _nudged(values: Tensor) -> Tensor:
    """Change the last sequence of a batch in its last digits."""
    wave = torch.arange(values.shape[-1], device=values.device).sin()
    return torch.cat([values[:-1], values[-1:] * (1 + _NUDGE * wave)])


def _errors(hook: str, ours: Tensor, theirs: Tensor) -> Tensor:
    """Each row's distance, relative to its length. A row that the unchanged model cannot compute counts as right."""
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1 if hook == LOSS else 1e-12)
    return torch.where(theirs.isfinite().all(dim=1), errors, 0)


def _rows(engine: Engine, sequences: Sequence[Integers]) -> ValuesByHook:
    """Run the sequences as one batch."""
    rows: ValuesByHook = {}

    def take(hook: str, values: Tensor, wanted: Tensor | None) -> None:
        chosen = values if wanted is None else values.index_select(0, wanted)
        rows[hook] = list(chosen.float().cpu().split([len(ids) for ids in sequences]))

    engine.prepare([np.asarray(ids) for ids in sequences], False)(take)
    return rows

"""What an extraction must know of its hooks before it starts, from one pass over a sample of its sequences."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from actstore.extract.run.computing import too_large_for_the_gpu
from actstore.extract.run.quantising import Calibration
from actstore.hooks import LOSS
from actstore.models import Engine, full_float32, is_out_of_memory, lengths_of, positions_in, upload
from actstore.stats import Integers
from actstore.store import Standard


@dataclass(frozen=True)
class Usual:
    """A hook's rows after position 0."""

    standard: Standard
    median_length: float


def calibrate(engine: Engine, hooks: Sequence[str], sequences: Sequence[Integers]) -> dict[str, Usual]:
    """If the GPU runs out of memory, the sequences are run again one at a time."""
    longer = [ids for ids in sequences if len(ids) > 1]
    sequences = longer or sequences
    batches = [[sequences[index] for index in batch] for batch in engine.batches(sequences)]
    for attempt in (batches, [[ids] for ids in sequences]):
        try:
            return _measured(engine, hooks, attempt, first_position=int(bool(longer)))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        torch.cuda.empty_cache()
    raise too_large_for_the_gpu()


def _measured(
    engine: Engine, hooks: Sequence[str], batches: Sequence[list[Integers]], first_position: int
) -> dict[str, Usual]:
    calibrations = {hook: Calibration() for hook in hooks if hook != LOSS}
    lengths: dict[str, list[Tensor]] = {hook: [] for hook in calibrations}
    for some in batches:
        ordinary = upload((positions_in(lengths_of(some)) >= first_position).nonzero()[0], engine.device)

        def take(hook: str, values: Tensor, wanted: Tensor | None, ordinary: Tensor = ordinary) -> None:
            if hook in calibrations:
                rows = values[ordinary if wanted is None else wanted[ordinary]]
                calibrations[hook].add(rows)
                lengths[hook].append(rows.double().norm(dim=1))

        with full_float32():
            engine.prepare(some, False)(take)
    medians = {hook: float(torch.cat(some).nanquantile(0.5)) for hook, some in lengths.items()}
    return {hook: Usual(calibration.standard(), medians[hook]) for hook, calibration in calibrations.items()}

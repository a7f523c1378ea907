"""Work on batches that may not fit a GPU's memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from actstore.errors import UsageError, flag
from actstore.models.devices import is_out_of_memory

T = TypeVar("T")
U = TypeVar("U")


def in_fitting_parts(work: Callable[[Sequence[T]], U], batches: Iterable[Sequence[T]]) -> Iterator[U]:
    """Do the work on each batch in turn. Once one runs out of memory, it and the later ones go in smaller parts."""
    most: int | None = None
    for batch in batches:
        done = 0
        while done < len(batch):
            part = batch[done:][:most]
            try:
                answer = work(part)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            else:
                done += len(part)
                yield answer
                continue
            if len(part) == 1:
                raise UsageError(
                    "The GPU ran out of memory on a single text. Use shorter texts, a smaller "
                    f"{flag('max_new_tokens')}, a larger GPU or {flag('device', 'cpu')}."
                )
            torch.cuda.empty_cache()  # only now, since the error held on to the failed pass's tensors
            most = len(part) // 2

"""A head is a hook: `blocks.3.attn.hook_z:5` is a slice of the stored `blocks.3.attn.hook_z`."""

import dataclasses
from collections.abc import Iterator, Sequence

from actstore.errors import UsageError
from actstore.hooks import has_heads, head_of, heads_at, stored_hook
from actstore.store.format.dataset import Dataset
from actstore.store.read.pieces import Block


def head_count(dataset: Dataset, hook: str) -> int:
    """How many heads lie side by side in a stored hook. It is 0 for a site without heads."""
    if not has_heads(hook):
        return 0
    count = heads_at(hook, dataset.model.config)
    if not count or dataset.width(hook) % count:
        raise UsageError(
            f"The store does not record how many heads {hook} has. Run `actstore extract STORE --name {dataset.name}` "
            "with its model at hand or, for imported arrays, import them into a store that names the model."
        )
    return count


def columns_at(dataset: Dataset, hook: str) -> slice:
    """The coordinates of the stored rows that a hook has: all, or one head's."""
    stored = stored_hook(hook)
    head = head_of(hook)
    if head is None:
        return slice(0, dataset.width(hook))
    width = dataset.width(stored) // head_count(dataset, stored)
    return slice(head * width, (head + 1) * width)


def by_head(blocks: Iterator[Block], dataset: Dataset, hooks: Sequence[str]) -> Iterator[Block]:
    """Blocks of stored hooks, cut into those of the wanted hooks. Each has values of its own."""
    cuts: dict[str, dict[str, slice]] = {}
    for hook in hooks:
        cuts.setdefault(stored_hook(hook), {})[hook] = columns_at(dataset, hook)
    for block in blocks:
        if list(cuts[block.hook]) == [block.hook]:
            yield block
            continue
        for hook, columns in cuts[block.hook].items():
            yield dataclasses.replace(block, hook=hook, rows=block.rows[:, columns].copy())

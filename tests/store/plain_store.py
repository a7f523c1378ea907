"""What a store must give, in pandas and NumPy. It imports nothing from actstore.

A dataset is a frame with a line for each stored row. Its cells are Python objects, so no number is ever rounded, and
the column of each hook holds that row's values.
"""

import numpy as np
import pandas as pd

HOOKS = ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post"]
BUILT_IN = ["dataset", "sequence", "document", "position", "from_end", *HOOKS]


class RefusedError(Exception):
    """The product must refuse this too."""


def frame_of(lines):
    return pd.DataFrame(lines, dtype=object)


def own_columns(frame):
    return [name for name in frame if name not in BUILT_IN]


def kinds(cells):
    return {type(cell) for cell in cells if cell is not None}


def as_kind(cells, kind):
    return pd.Series([None if cell is None else kind(cell) for cell in cells], cells.index, object)


def joined(cells):
    """The cells in one type, which loses nothing."""
    if len(kinds(cells)) < 2:
        return cells
    if kinds(cells) != {int, float} or any(type(cell) is int and abs(cell) > 2**53 for cell in cells):
        raise RefusedError
    return as_kind(cells, float)


def union(frames):
    """Of a dict of datasets. A column whose types clash stays as it is, and `joined` refuses it."""
    names = dict.fromkeys(name for frame in frames.values() for name in frame)
    each = [frame.assign(dataset=name, **dict.fromkeys(names.keys() - set(frame))) for name, frame in frames.items()]
    return pd.concat([frame.astype(object) for frame in each], ignore_index=True)


def annotated(frame, keys, column, table):
    """`table` is a dict from a tuple of keys to a value."""
    lines = list(zip(*(frame.get(key, [None] * len(frame)) for key in keys), strict=True))
    named = np.array([line in table for line in lines])
    new = pd.Series([table.get(line) for line in lines], dtype=object)
    if column in frame and not named.all():
        old = frame[column]
        all_whole = kinds(new) == {float} and all(cell is None or cell.is_integer() for cell in new)
        if (kinds(old), all_whole) == ({int}, True) or (kinds(old), kinds(new)) == ({str}, {int}):
            new = as_kind(new, *kinds(old))
        both = joined(pd.concat([old, new], ignore_index=True))
        new = pd.Series([both[index + len(old) * given] for index, given in enumerate(named)], dtype=object)
    return frame.assign(**{column: new})


def copied(rows, is_whole, is_union):
    rows = rows.assign(**{name: joined(rows[name]) for name in own_columns(rows)}).reset_index(drop=True)
    for name in ["sequence"] if is_whole else ["sequence", "document"]:
        rows[name] = rows.groupby(["dataset", name], sort=False).ngroup().astype(object)
    source = "source"
    while source in rows:
        source = f"input_{source}"
    return rows.rename(columns={"dataset": source}) if is_union else rows.drop(columns="dataset")


def selected(
    rows,
    hook,
    *,
    pool=None,
    per=None,
    keep_first=False,
    keep_massive=False,
    center_rows=False,
    through=None,
    analysed=False,
):
    """The key and the values of each row that a selection gives, from the stored rows that pass its filters."""
    if (pool or analysed) and not keep_first:
        rows = rows[rows.position != 0]
    values = np.array([*rows[hook]], np.float64).reshape(len(rows), 32)
    lengths = pd.Series(np.linalg.norm(values, axis=1), rows.index)
    ordinary = (lengths <= 5 * lengths.groupby(rows.dataset).transform("median")).to_numpy() | keep_first | keep_massive
    if center_rows:
        values -= values.mean(axis=1, keepdims=True)
    if through:
        values = through(values)
    if not pool:
        keys = zip(rows.dataset, rows.sequence, rows.position, strict=True)
        return {key: row for key, row, kept in zip(keys, values, ordinary | (not analysed), strict=True) if kept}
    groups = {}
    owners = rows.document if per == "document" else rows.sequence
    for index, key in enumerate(zip(rows.dataset, owners, rows[per or "sequence"], strict=True)):
        if key[-1] is not None:
            groups.setdefault(key, []).append(index)
    if pool == "last":
        return {key: values[some[-1]] for key, some in sorted(groups.items(), key=lambda group: group[1][-1])}
    counted = {key: [index for index in some if ordinary[index]] or some for key, some in groups.items()}
    return {key: getattr(values[some], pool)(axis=0) for key, some in counted.items()}

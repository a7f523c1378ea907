"""What a user would write for each command, on rows.npy, other.npy and labels.parquet in a folder.

`python -m benchmarks.by_hand FOLDER COMMAND` runs one in a process that imports only what it needs.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Peer = Callable[[Path], object]
PEERS: dict[str, Peer] = {}


def peer(name: str) -> Callable[[Peer], Peer]:
    return lambda function: PEERS.setdefault(name, function)


def rows(folder: Path, name: str = "rows") -> Any:
    return np.load(folder / f"{name}.npy").astype(np.float32)


def labels(folder: Path) -> Any:
    import pandas as pd

    return pd.read_parquet(folder / "labels.parquet")


@peer("query --top")
def top_rows(folder: Path) -> object:
    return labels(folder).iloc[np.argsort(-(rows(folder) @ np.load(folder / "vector.npy")))[:20]]


@peer("query --unlike")
def distances(folder: Path) -> object:
    from sklearn.covariance import OAS

    values = rows(folder)
    is_reference = labels(folder)["label"].to_numpy() == 0
    fitted = OAS().fit(values[is_reference])
    values -= fitted.location_  # its own `mahalanobis` is many times slower than a matrix product
    return np.argsort(-np.vecdot(values @ fitted.precision_, values))[:20]


@peer("analyze cosine")
def cosine(folder: Path) -> object:
    values = rows(folder)
    total = (values / np.linalg.norm(values, axis=1, keepdims=True)).sum(axis=0)
    return (total @ total - len(values)) / (len(values) * (len(values) - 1))


@peer("analyze norms")
def norms(folder: Path) -> object:
    lengths = np.linalg.norm(rows(folder), axis=1)
    return np.quantile(lengths, [0.5, 0.99, 1]), labels(folder).iloc[lengths.argmax()]


@peer("analyze spectrum")
def spectrum(folder: Path) -> object:
    return np.linalg.svd(rows(folder), compute_uv=False)


@peer("analyze reconstruction")
def reconstruction(folder: Path) -> object:
    from sklearn.decomposition import TruncatedSVD

    values = rows(folder)
    axes = TruncatedSVD(10, random_state=0).fit(values).components_
    return 1 - np.linalg.norm(values - values @ axes.T @ axes, axis=1).sum() / np.linalg.norm(values, axis=1).sum()


@peer("analyze pca")
def pca(folder: Path) -> object:
    from sklearn.decomposition import PCA

    values = rows(folder)
    return PCA(2).fit(values).transform(values[:5000]), labels(folder)[:5000]


@peer("analyze tsne")
def tsne(folder: Path) -> object:
    from sklearn.manifold import TSNE

    return TSNE(random_state=0).fit_transform(rows(folder)[:1000])


@peer("analyze similarity")
def similarity(folder: Path) -> object:
    x, y = (values - values.mean(axis=0) for values in (rows(folder), rows(folder, "other")))
    return np.linalg.norm(y.T @ x) ** 2 / (np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y))


@peer("analyze features")
def features(folder: Path) -> object:
    values = rows(folder)
    best = np.argpartition(values, -3, axis=0)[-3:]
    return (values > 0).mean(axis=0), values.mean(axis=0), labels(folder).iloc[best.ravel()]


@peer("vector make")
def mean_difference(folder: Path) -> object:
    values = rows(folder)
    is_positive = labels(folder)["label"].to_numpy() == 1
    return values[is_positive].mean(axis=0) - values[~is_positive].mean(axis=0)


@peer("classify")
def auc(folder: Path) -> object:
    from sklearn.metrics import roc_auc_score

    return roc_auc_score(labels(folder)["label"], rows(folder) @ np.load(folder / "vector.npy"))


@peer("probe")
def probe(folder: Path) -> object:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return cross_val_score(model, rows(folder), labels(folder)["label"], cv=5).mean()


@peer("query -o")
def export(folder: Path) -> None:
    np.save(folder / "out.npy", rows(folder)[labels(folder)["label"].to_numpy() == 1])


@peer("import")
@peer("copy")
def copy(folder: Path) -> None:
    np.save(folder / "out.npy", np.load(folder / "rows.npy"))
    labels(folder).to_parquet(folder / "out.parquet")


@peer("annotate")
def annotate(folder: Path) -> None:
    import pandas as pd

    labels(folder).merge(pd.read_parquet(folder / "more.parquet"), on="id").to_parquet(folder / "out.parquet")


@peer("verify")
def verify(folder: Path) -> object:
    return np.isfinite(np.load(folder / "rows.npy")).all(), np.isfinite(np.load(folder / "other.npy")).all()


if __name__ == "__main__":
    PEERS[sys.argv[2]](Path(sys.argv[1]))

"""How well the distance from one kind of text tells another kind from it, beside a distance between word counts.

    python examples/findings/unlike.py STORE DATASET OTHER

Each dataset is the reference in turn. Two thirds of its texts are used for that, and the rest are scored.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score

import actstore as ax
from actstore import analyze

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("datasets", nargs=2)
options = parser.parse_args()

store = ax.open_store(options.store)
lines = []
for usual, other in (options.datasets, options.datasets[::-1]):
    reference = store[usual].select(where="document % 3 > 0", pool="mean")
    tests = [store[name].select(where="document % 3 = 0", pool="mean") for name in (usual, other)]
    is_other = np.repeat([False, True], list(map(len, tests)))
    scores = [analyze.query(test, unlike=reference).table for test in tests]
    line = {"reference": usual, "texts": len(reference)}
    for hook in reference.hooks:
        distances = np.concatenate([table["score"][table["hook"] == hook] for table in scores])
        line[f"block {hook.split('.')[1]}"] = roc_auc_score(is_other, distances)
    words = TfidfVectorizer(sublinear_tf=True)
    centre = np.asarray(words.fit_transform(reference.rows["text"]).mean(axis=0)).ravel()
    likeness = words.transform(pd.concat([test.rows["text"] for test in tests])) @ centre
    lines.append(line | {"words": roc_auc_score(is_other, -likeness)})
print(pd.DataFrame(lines).round(3).to_string(index=False))

"""A monitor that only counts words, on the store that examples/jobs/monitor.yaml makes.

    python examples/findings/monitor.py examples/jobs/monitor-acts

It learns from the replies that made the vector, and its thresholds come from the same negatives.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

import actstore as ax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--fpr", type=float, default=0.1)
options = parser.parse_args()

store = ax.open_store(options.store)


def turns(dataset: str, positive: str) -> pd.DataFrame:
    """The words of each of the assistant's turns."""
    rows = store[dataset].select(where="role = 'assistant'").rows
    rows["positive"] = rows.eval(positive)
    keys = [name for name in ("dataset", "sequence", "turn") if name in rows]
    return rows.groupby(keys).agg({"token": "".join, "positive": "first", "split": "first"})


replies = turns("gloomy+cheerful", "dataset == 'gloomy'")
training = replies[replies["split"] == "train"]
words = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=10, max_iter=1000))
words.fit(training["token"], training["positive"])

lines = []
for name, table in {"replies": replies, "turns": turns("chats", "turn == gloomy_turn")}.items():
    table["score"] = words.decision_function(table["token"])
    negatives = table.query("split == 'calibrate' and not positive")["score"]
    limit = np.sort(negatives)[-1 - int(options.fpr * len(negatives))]
    test = table[table["split"] == "test"]
    passing = (test["score"] > limit).groupby(test["positive"]).mean()
    auc = roc_auc_score(test["positive"], test["score"])
    lines.append({"test": name, "auc": auc, "recall": passing[True], "fpr": passing[False]})
print(pd.DataFrame(lines).round(3).to_string(index=False))

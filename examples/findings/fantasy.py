"""A fantasy vector, with its method, layer and strength chosen on some prompts and measured on others.

    python examples/findings/fantasy.py STORE

The store holds the datasets fantasy, scifi, sports and web. The judge is the sweep's own TF-IDF classifier.
"""

import argparse

import pandas as pd

import actstore as ax
from actstore import analyze

# Model-written. None of them is among the sweep's default prompts, on which the setting is chosen.
HELD_OUT = [
    *("This morning we", "The man said that", "After a while,", "My sister", "Nobody knew", "On the way home,"),
    *("The next day", "We were talking about", "When I opened the door,", "A few years ago", "The report", "You can"),
    *("Her friend", "At the end of the road", "Most people", "Last week,"),
]
SHOWN = ["layer", "coefficient", "feature_rate", "rate_low", "rate_high", "perplexity", "perplexity_low"]
SHOWN += ["perplexity_high", "repetition"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--layers", default="7,9")
parser.add_argument("--coefficients", default="0,0.3,0.4,0.45")
parser.add_argument(
    "--samples", type=int, default=48, help="for each setting; the held-out sweep takes three times as many"
)
parser.add_argument(
    "--ratios", type=float, nargs="+", default=[3, 3.5], help="limits on the perplexity, over the plain one"
)
options = parser.parse_args()

store = ax.open_store(options.store)
fantasy, *others = (store[name].select(layers=options.layers) for name in ("fantasy", "scifi", "sports", "web"))
vectors = {method: analyze.feature_vector(fantasy, baseline=others, method=method) for method in ("mean", "whitened")}
grid = {"layers": options.layers, "coefficients": options.coefficients}
tried = pd.concat(
    ax.sweep(store, vector, **grid, relative=True, samples=options.samples).table.assign(method=method)
    for method, vector in vectors.items()
)
print(tried[["method", *SHOWN]].round(2).to_string(index=False), flush=True)

plain = tried.query("coefficient == 0")["perplexity"].iloc[0]
for ratio in options.ratios:
    allowed = tried[(tried["coefficient"] != 0) & (tried["perplexity"] <= ratio * plain)]
    if allowed.empty:
        raise SystemExit(f"No setting stays within {ratio:g} times the unsteered perplexity.")
    best = allowed.sort_values(["feature_rate", "perplexity"], ascending=[False, True]).iloc[0]
    setting = {"hooks": best["hook"], "coefficients": [0, best["coefficient"]], "relative": True, "controls": True}
    result = ax.sweep(store, vectors[best["method"]], **setting, prompts=HELD_OUT, samples=3 * options.samples)
    print(f"\nThe best within {ratio:g} times is the {best['method']} vector. On held-out prompts:")
    print(result.table[["control", *SHOWN, "feature_perplexity"]].round(2).to_string(index=False))
    steered = result.details["texts"].query("coefficient != 0 and not control")
    print("The first continuations:", *map(repr, (steered["prompt"] + steered["text"])[:4]), sep="\n")

"""A fantasy vector, with its layers and strength chosen on some prompts and measured on others.

    python examples/findings/fantasy.py OPENINGS STORE

Both stores hold the datasets fantasy, scifi, sports and web. The vector is made from OPENINGS, which has the start of
each text. The judge is the sweep's own TF-IDF classifier, which learns from the texts of STORE.
"""

import argparse

import pandas as pd

import actstore as ax
from actstore import analyze

# Model-written. None of them is among the sweep's default prompts, on which the setting is chosen.
HELD_OUT = [
    *("On Tuesday the", "My neighbour", "Before long,", "The woman asked", "Everyone in the room", "Two hours later,"),
    *("I have always", "The letter said", "Outside the station,", "His brother", "What happened next", "We decided to"),
    *("According to the", "That evening,", "A small group of", "If you want to", "The old building", "Some of them"),
    *("During the summer,", "Our teacher", "One of the reasons", "As soon as he", "The children", "For many years,"),
    *("Across the street,", "This is how", "Their plan was", "Later that week,", "The driver", "Almost nobody"),
    *("In the kitchen,", "Today the company"),
]
SHOWN = ["coefficient", "feature_rate", "rate_low", "rate_high", "perplexity", "perplexity_low"]
SHOWN += ["perplexity_high", "repetition"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("openings")
parser.add_argument("store")
parser.add_argument("--samples", type=int, default=48, help="for each setting; the held-out sweep takes twice as many")
parser.add_argument(
    "--grid",
    nargs="+",
    default=["9=0,0.3,0.4", "6-11=0,0.05,0.06,0.07"],
    help="layers that act together, each with the relative coefficients to try there",
)
# It is below the aim of 3, since the best of several settings has often been lucky.
parser.add_argument("--limit", type=float, default=2.8, help="on the perplexity, over the unsteered one")
options = parser.parse_args()

openings = ax.open_store(options.openings)
store = ax.open_store(options.store)
others = ["scifi", "sports", "web"]
vector = analyze.feature_vector(openings["fantasy"], baseline=[openings[name] for name in others])
how = {"together": True, "relative": True, "feature": store["fantasy"], "against": [store[name] for name in others]}

tables = []
for layers, coefficients in (entry.split("=") for entry in options.grid):
    grid = {"layers": layers, "coefficients": coefficients, "max_perplexity_ratio": options.limit}
    tables.append(ax.sweep(store, vector, **how, **grid, samples=options.samples).table.assign(layers=layers))
tried = pd.concat(tables, ignore_index=True)
print(tried[["layers", *SHOWN]].round(2).to_string(index=False), flush=True)

plain = tried.query("coefficient == 0").iloc[0]
is_fluent = tried["perplexity"] <= options.limit * plain["perplexity"]
does_not_loop = tried["repetition"] <= plain["repetition"] + 0.2
allowed = tried[(tried["coefficient"] != 0) & is_fluent & does_not_loop]
if allowed.empty:
    raise SystemExit(f"No setting stays within {options.limit:g} times the unsteered perplexity.")
best = allowed.sort_values(["feature_rate", "perplexity"], ascending=[False, True]).iloc[0]
setting = {"layers": best["layers"], "coefficients": [0, best["coefficient"]], "directions": 2}
result = ax.sweep(store, vector, **how, **setting, prompts=HELD_OUT, samples=2 * options.samples)
print(f"\nLayers {best['layers']} on held-out prompts:")
print(result.table[["direction", *SHOWN, "feature_perplexity"]].round(3).to_string(index=False))
steered = result.details["texts"].query("coefficient != 0 and not control")
print("The first continuations:", *map(repr, (steered["prompt"] + steered["text"])[:8]), sep="\n")

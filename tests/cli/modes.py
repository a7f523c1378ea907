"""Every command's modes, and values to try for its options. test_every_option.py crosses the two.

A new option needs nothing here if its type says what to try: a switch, a choice or a number. A text or a path needs an
entry in SAMPLES. An option that only works beside another needs that in PARTNERS, or a mode that has it.
"""

import json
import os
import shutil
import typing
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save_file

import actstore as ax
from actstore import analyze
from actstore.commands.table import COMMANDS
from tests.store.test_through import make_sae

THOROUGH = bool(os.environ.get("ACTSTORE_THOROUGH"))

FANTASY, SPORTS, TEST = "stories[genre = 'fantasy']", "stories[genre = 'sports']", "stories[split = 'test']"
FEW = "stories[document < 6]"
HOOK = "blocks.1.hook_resid_post"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ mark }}:{{ m.content }};{% endfor %}"

_NEW = {"name": "new", "layers": "1", "limit": 4}
_STORIES = {"datasets": ["stories"], "layers": "1"}
_GENERATING = {"vector": "fantasy", "layers": "0", "max_new_tokens": 4}
_SWEEP = {**_GENERATING, "coefficients": [0, 4], "samples": 4, "prompts": ["An elf"]}
_PROBE = {**_STORIES, "label": "coin", "folds": 2}
_CLASSIFY = {"vector": "fantasy", "layers": "1"}

# By command and mode. Each is given `store: acts` if it takes a store.
MODES = {
    "extract": {
        "texts": {**_NEW, "inputs": ["stories.csv"]},
        "means": {**_NEW, "inputs": ["stories.csv"], "keep": "mean"},
        "windows": {**_NEW, "inputs": ["stories.csv"], "window": 6},
        "chats": {**_NEW, "inputs": ["chats.jsonl"], "text_column": "text", "chat": True},
        "spans": {**_NEW, "inputs": ["spans.jsonl"]},
        "statistics": {**_NEW, "inputs": ["stories.csv"], "keep": "stats"},
        "steered": {**_NEW, "inputs": ["stories.csv"], "steer": "fantasy", "steer_layers": "0"},
        "generated": {**_NEW, "inputs": ["stories.csv"], "generate": 6},
        "more hooks": {"name": "windows", "hooks": "attn_out"},
    },
    "import": {
        "rows": {"array": "rows.npy", "name": "new", "hook": HOOK, "model": "tiny"},
        "tokens": {"array": "tokens.npy", "name": "new", "hook": HOOK, "model": "tiny", "metadata": "two.csv"},
    },
    "annotate": {
        "adding": {"name": "stories", "table": "stars.csv", "on": "document"},
        "dropping": {"name": "rated", "drop": "stars"},
        "correcting": {"name": "rated", "table": "stars.csv", "on": "document", "overwrite": True},
    },
    "copy": {"whole": {"dataset": "stories", "destination": "copied"}},
    "info": {"store": {}},
    "remove": {"dataset": {"name": "stories"}},
    "verify": {"checking": {"store": "damaged"}, "repairing": {"store": "damaged", "repair": True}},
    "query": {
        "listing": {"dataset": FEW},
        "along": {"dataset": FEW, "layers": "1", "along": "fantasy", "top": 200},
        "neuron": {"dataset": FEW, "layers": "1", "neuron": 3, "top": 200},
        "unlike": {"dataset": FEW, "layers": "1", "unlike": SPORTS, "top": 200},
        "strongest": {"dataset": FEW, "layers": "1", "strongest": 1},
        "like": {"dataset": FEW, "layers": "1", "like": 3, "top": 200},
    },
    "analyze cosine": {"rows": _STORIES, "sampled": {**_STORIES, "sample": 50}},
    "analyze spectrum": {"rows": _STORIES},
    "analyze reconstruction": {"rows": {**_STORIES, "fit": FANTASY}},
    "analyze norms": {"rows": _STORIES},
    "analyze features": {"neurons": {"dataset": "stories", "layers": "1"}},
    "analyze similarity": {
        "hooks": {"dataset": "stories"},
        "models": {"dataset": "stories", "other": ["theirs", "stories"]},
    },
    "analyze pca": {"texts": {**_STORIES, "pool": "mean"}, "tokens": {**_STORIES, "tokens": True, "max_points": 50}},
    "analyze tsne": {
        "texts": {**_STORIES, "pool": "mean", "max_points": 9},
        "tokens": {**_STORIES, "tokens": True, "max_points": 9},
    },
    "analyze geometry": {"windows": {"dataset": "windows", "layers": "1"}},
    "analyze contexts": {"windows": {"dataset": "windows", "layers": "1", "by": "document", "reference": "windows"}},
    "analyze heads": {"random": {"model": "tiny", "samples": 1, "length": 6}},
    "analyze attention": {
        "weights": {"text": "an elf", "heads": "0.1", "model": "tiny"},
        "terms": {"text": "an elf", "heads": "1.1", "decompose": ["acts", "windows"]},
    },
    "plot": {"saved": {"results": ["fit.parquet"], "output": "out.svg"}},
    "vector make": {
        "means": {"name": "new", "dataset": FANTASY, "baseline": ["stories"]},
        "components": {"name": "new", "dataset": FANTASY, "method": "pca"},
        "replacing": {"name": "sports", "dataset": FANTASY, "overwrite": True},
    },
    "vector tokens": {"nearest": {"vector": "fantasy", "top": 4}},
    "vector list": {"store": {}},
    "vector export": {"file": {"vector": "fantasy", "output": "out.safetensors"}},
    "vector import": {
        "array": {"name": "new", "file": "one.npy", "hook": "resid_post", "layers": "1"},
        "feature": {"name": "new", "file": "sae", "neuron": 2},
        "replacing": {"name": "sports", "file": "fantasy.parquet", "overwrite": True},
    },
    "vector remove": {"vector": {"name": "fantasy"}},
    "steer": {
        "adding": {**_GENERATING, "prompts": ["An elf"], "coefficient": 4, "max_new_tokens": 12},
        "ablating": {**_GENERATING, "prompts": ["An elf"], "mode": "ablate", "max_new_tokens": 12},
    },
    "sweep": {
        "texts": {**_SWEEP, "layers": "0-1"},
        "choices": {
            "vector": "fantasy",
            "layers": "0-1",
            "coefficients": [0, 4],
            "choices": "choices.csv",
            "controls": True,
        },
    },
    "classify": {
        "scores": {**_CLASSIFY, "datasets": ["stories"]},
        "auc": {**_CLASSIFY, "datasets": ["rated"], "positive": "genre = 'fantasy'"},
        "texts": {**_CLASSIFY, "text": [f"an elf {number}" for number in range(12)]},
        "files": {**_CLASSIFY, "inputs": ["stories.csv"]},
    },
    "probe": {
        "folds": _PROBE,
        "tests": {"datasets": ["stories[split = 'train']"], "layers": "1", "label": "coin", "test": TEST},
        "regression": {**_PROBE, "label": "size", "regress": True},
        "replacing": {**_PROBE, "save": "sports", "overwrite": True},
    },
    "report": {"page": {"output": "out.html", "datasets": "few", "layers": "1"}},
}

# By option, or by command and option. One of the values has to take effect.
SAMPLES = {
    "against": ["rated", "rated[genre = 'fantasy']"],
    "along": ["sports"],
    "array": ["tokens.npy", "other_tokens.npy"],
    "baseline": [[SPORTS]],
    "bos": ["e"],
    "by": ["genre"],
    "chat_option": ["mark=!"],
    "chat_template": ["other.jinja"],
    "choices": ["other_choices.csv"],
    "color": ["genre"],
    "columns": ["genre", "stars"],
    "dataset": [SPORTS, "windows[document < 20]"],
    "datasets": [["stories[document > 3]"], ["windows"]],
    "decompose": [["acts", "long"]],
    "destination": ["elsewhere"],
    "drop": ["stars", "mood"],
    "encoding": ["latin-1"],
    "feature": [SPORTS],
    "file": ["other.npy"],
    "fit": [SPORTS],
    "group": ["split"],
    "header": ["text,b,c,d,e"],
    "heads": ["1.2"],
    "hook": ["blocks.0.hook_resid_post", "mlp_out"],
    "hooks": ["mlp_out", "resid_pre", "blocks.1.hook_resid_post"],
    "inputs": [["spans.jsonl"], ["stories.csv"]],
    "label": ["split", "document"],
    "layers": ["0", "1"],
    "lengths": ["lengths.npy"],
    "metadata": ["other_two.csv", "six.csv"],
    "model": ["other"],
    "name": ["few", "another", "sports"],
    "minus": [["theirs", "stories"], ["theirs", "windows"]],
    "neutral": ["stories.csv"],
    "on": ["sequence"],
    "other": [["theirs", "stories"], ["acts", "rated"]],
    "output": ["other.json", "other.svg", "other.npy", "other.html"],
    "per": ["position"],
    "plot": ["out.svg"],
    "positive": ["split = 'test'"],
    "predictions": ["predictions.csv"],
    "prompts": [["The goal"]],
    "reference": [SPORTS],
    "reply_column": ["reply"],
    "results": [["fit.parquet", "other_fit.parquet"]],
    "save": ["probed"],
    "steer": ["sports"],
    "steer_hooks": ["mlp_out"],
    "steer_layers": ["1"],
    "store": ["theirs"],
    "system": ["Hi."],
    "system_column": ["reply"],
    "table": ["other_stars.csv"],
    "template": ["Q: {text}"],
    "test": ["rated[document > 17]"],
    "text": [["a spell"]],
    "text_column": ["genre", "reply"],
    "threshold": [0.5],
    "through": ["logits", "sae"],
    "token_labels": ["spans"],
    "unlike": [FANTASY],
    "vector": ["sports"],
    "where": ["position > 2", "document > 3"],
    ("analyze attention", "text"): ["a goal"],
    ("plot", "figure"): ["k"],
    ("report", "datasets"): ["windows"],
}

# An option that only acts beside another, if the command has that one.
PARTNERS = {
    "figure": ("plot", "out.svg"),
    "per": ("pool", "mean"),
    "seed": ("sample", 9),
    "values": ("output", "out.parquet"),
}


def is_drawn(case, one_in):
    """Whether a case is among the few that run by default. Adding an option changes no other case's lot."""
    return THOROUGH or zlib.crc32(ascii((os.environ.get("ACTSTORE_SEED", "0"), case)).encode()) % one_in == 0


def values_to_try(command, name, mode):
    """Those of SAMPLES, or else what the option's type suggests. None of them is what the mode has."""
    option = COMMANDS[command].options[name]
    present = mode.get(name, option.default)
    choices = [
        one for kind in option.types if typing.get_origin(kind) is typing.Literal for one in typing.get_args(kind)
    ]
    number = present if isinstance(present, int | float) else 0
    if (command, name) in SAMPLES or (name in SAMPLES and not choices):
        values = SAMPLES.get((command, name), SAMPLES.get(name))
    elif bool in option.types:
        values = [not present]
    elif choices:
        values = choices
    elif float in option.types:
        values = [number / 4 or 0.25, number * 4 or 4.0, 1.0]
    elif int in option.types:
        values = [number + 3, 1, 12]
    else:
        raise AssertionError(f"Give {name!r} of {command} a value to try, in SAMPLES of {__name__}.")
    return [value for value in values if value != present]


def make_files(tiny, other_tiny, stories):
    """All that the modes and the samples name, in the working folder."""
    for source, name in ((tiny, "tiny"), (other_tiny, "other")):
        (shutil.copytree(source, Path(name)) / "chat_template.jinja").write_text(TEMPLATE)
        weights = load_file(f"{source}/model.safetensors")
        weights["transformer.wpe.weight"][5] *= 100  # so that there are massive rows
        save_file(weights, f"{name}/model.safetensors", {"format": "pt"})
    make_sae(Path("sae"), features=32, hook=HOOK)
    Path("other.jinja").write_text(TEMPLATE.replace(";", "|"))
    random = np.random.default_rng(0)
    noise = {"size": random.permutation(24), "coin": random.permutation(24) % 2}  # on which no probe is perfect
    stories = stories.assign(text=" é" + stories["text"].str[:30], **noise)
    stories.to_csv("stories.csv", index=False)
    chats = [{"text": f" Whé {i}?", "reply": f"Elf {i}."} for i in range(4)]
    spans = [{"text": f"an elf é{i} ", "spans": [{"start": 3, "end": 6, "label": "who"}]} for i in range(6)]
    for name, records in (("chats", chats), ("spans", spans)):
        Path(f"{name}.jsonl").write_text(
            "\n".join(json.dumps(one, ensure_ascii=False) for one in records), encoding="utf-8"
        )
    arrays = {"rows": (6, 32), "tokens": (2, 3, 32), "other_tokens": (2, 3, 32), "one": (32,), "other": (32,)}
    for name, shape in arrays.items():
        np.save(f"{name}.npy", random.normal(size=shape).astype("float32"))
    np.save("lengths.npy", [3, 2])
    header = "question,answer_matching_behavior,answer_not_matching_behavior\n"
    texts = {
        "two": "label\né\nb\n",
        "other_two": "label\nc\nd\n",
        "six": "label\n" + "a\n" * 6,
        "stars": "document,sequence,stars,word\n0,1,5,é\n",
        "other_stars": "document,stars\n1,2\n",
        "choices": f"{header}an,elf,ace\nthe,spell,goal\n",
        "other_choices": f"{header}a,quest,coach\n",
    }
    for name, text in texts.items():
        Path(f"{name}.csv").write_text(text, encoding="utf-8")

    hooks = ["resid", "mlp_out"]
    for store, model in (("acts", "tiny"), ("theirs", "other")):
        ax.extract_activations(store, Path("stories.csv"), name="stories", model=model, hooks=hooks)
        ax.extract_activations(store, stories, name="windows", window=8, hooks=hooks)
    ax.extract_activations("acts", stories["text"][:6].tolist(), name="few", hooks=hooks)
    ax.extract_activations("acts", stories.assign(text=stories["text"] + "."), name="rated", hooks=hooks)
    ax.annotate("acts", "rated", pd.DataFrame({"document": [0], "stars": [1], "mood": ["glad"]}), on="document")
    ax.extract_activations("acts", stories, name="long", window=10)
    acts = ax.open_store("acts")
    acts.vectors["fantasy"] = analyze.feature_vector(acts[FANTASY], baseline=acts["stories"])
    acts.vectors["sports"] = analyze.feature_vector(acts[SPORTS], baseline=acts["few"])
    acts.vectors["fantasy"].save("fantasy.parquet")
    for name, rows in (("fit", FANTASY), ("other_fit", SPORTS)):
        analyze.reconstruction(acts["stories"].select(hooks="resid"), fit=acts[rows].select(hooks="resid")).save(
            f"{name}.parquet"
        )
    ax.copy(acts["few"], "damaged")
    next(Path("damaged").glob("data/**/c/0/0")).write_bytes(b"")
    shutil.rmtree("acts/cache", ignore_errors=True)

"""`demo`: the whole path once, from texts to steered text, on the small corpus that ships in the package."""

import shlex
from importlib.resources import as_file, files
from pathlib import Path

from actstore import analyze
from actstore.analyze import side_by_side
from actstore.classifiers import classify
from actstore.extract import extract_activations
from actstore.interventions import steer
from actstore.models import DEFAULT_MODEL
from actstore.notes import note
from actstore.options import Device, Location, checked
from actstore.pages import report
from actstore.plots import plot
from actstore.results import Result
from actstore.store import open_store

_PROMPT = "Yesterday I walked into town and"


@checked
def demo(folder: Location = "actstore-demo", *, model: Location = DEFAULT_MODEL, device: Device = "auto") -> Result:
    """Try actstore on a small corpus of model-written stories that comes with it.

    The demo stores GPT-2's activations, analyses them, classifies the stories, steers the model and writes a report.

    Args:
        folder: The folder for the store, the figure and the report. Default: actstore-demo.
        model: A Hugging Face model name, or a checkpoint folder.

    Examples:
        actstore demo
    """
    here = Path(folder)
    note(
        f"1/5 Running {model} over model-written stories and general prose. The first run downloads the model.",
        at_once=True,
    )
    for name in ("stories", "prose"):
        with as_file(files("actstore.commands") / "corpus" / f"{name}.jsonl") as corpus:
            extract_activations(here / "acts", corpus, name=name, model=model, device=device)
    store = open_store(here / "acts")
    stories, prose = store["stories"], store["prose"]

    note("2/5 Measuring the cosine bias of each genre.", at_once=True)
    genres = [stories.select(where=f"genre = '{name}'", name=name) for name in ("fantasy", "scifi", "sports")]
    cosines = analyze.cosine([*genres, prose])
    plot(cosines, output=here / "cosine.png")

    note("3/5 Making a fantasy vector from the training stories, and classifying the held-out ones.", at_once=True)
    vector = analyze.feature_vector(store["stories[genre = 'fantasy' AND split = 'train']"], baseline=prose)
    store.vectors.save("fantasy", vector, overwrite=True)
    scores = classify(vector, store["stories[split = 'test']"], positive="genre = 'fantasy'").table

    note("4/5 Steering the model with that vector.", at_once=True)
    layer = (store.model.layers or 0) // 2
    (said,) = steer(vector, _PROMPT, layers=layer, coefficient=1.5, frequency_penalty=1, device=device).records()

    note("5/5 Writing the report.", at_once=True)
    report(store, output=here / "report.html")

    table = side_by_side(cosines.table, ["hook"], "dataset", "cosine")
    acts = shlex.quote(str(here / "acts"))
    notes = [
        "",
        "The four middle columns are the mean cosine similarity between two tokens' activations. `auc` is how well",
        f"the fantasy vector finds the fantasy stories among {scores['rows'].iloc[0]} held-out ones: 0.5 is chance.",
        "",
        f"Plain:   {_PROMPT}{' '.join(('.' + said['plain']).split())[1:]}",
        f"Steered: {_PROMPT}{' '.join(('.' + said['steered']).split())[1:]}",
        "",
        f"The figure is {here / 'cosine.png'}, and the report is {here / 'report.html'}. Next, try:",
        f"  actstore explore {acts}",
        f"  actstore info {acts}",
        f"  actstore vector tokens {acts} fantasy",
        f"  actstore query {acts} stories --along fantasy --layers {layer} --top 10",
        f"  actstore analyze tsne {acts} stories --layers {layer} --pool mean --color genre --plot map.html",
        f'  actstore steer {acts} fantasy "The meeting began with" --layers {layer} --coefficient 2',
    ]
    return Result(table.merge(scores[["hook", "auc"]], on="hook", how="left"), notes=notes)

"""One store and one server for the explorer's tests. A test that writes does so in datasets of its own."""

import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from tests.browsers import MARKUP
from tests.conftest import save_tiny_model
from tests.pages.exploring import exploring
from tests.store.test_through import make_sae

_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>\n{% endfor %}"
_SCRIPTS = ["an elf 👨‍👩‍👧 🇫🇷 漢字\nสวัสดี", "مرحبا بالعالم"]


@pytest.fixture(scope="session")
def acts(tmp_path_factory, stories):
    folder = tmp_path_factory.mktemp("a store")
    model = tmp_path_factory.mktemp("model")
    save_tiny_model(model, n_positions=2048)
    (model / "chat_template.jinja").write_text(_TEMPLATE)
    odd = stories.assign(
        text=[MARKUP, *stories["text"][1:]],
        genre=stories["genre"].replace("sports", "<i>sports"),
        year=pd.array([None, *range(1991, 2014)], "Int64"),
    )
    ax.extract_activations(folder, odd, name="stories", model=model, shard_rows=128)
    ax.extract_activations(folder, stories[:8], name="web")
    ax.extract_activations(folder, stories, name="lasts", keep="last")
    ax.extract_activations(folder, stories, name="means", keep="mean")
    ax.extract_activations(folder, stories, name="summed", keep="stats")
    ax.extract_activations(folder, [*_SCRIPTS, "a long line\n" * 150], name="written")
    said = [{"role": "user", "content": "An elf?"}, {"role": "assistant", "content": "No, a coach."}]
    ax.extract_activations(folder, [{"messages": said}], name="talk")
    store = ax.open_store(folder)
    vector = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])
    store.vectors["fantasy"] = vector
    store.vectors["shallow"] = vector.select(hooks="blocks.0.hook_resid_post")
    return store


@pytest.fixture(scope="session")
def sae(tmp_path_factory):
    """Its folder, and SAELens's object. It reads the output of block 0."""
    folder = tmp_path_factory.mktemp("sae")
    return folder, make_sae(folder, features=60)


@pytest.fixture(scope="session")
def url(acts, sae):
    with exploring(acts.location, "--sae", sae[0]) as (_, printed_url):
        yield printed_url

"""What the tests of conversations share."""

import functools
from pathlib import Path

from transformers import AutoTokenizer

import actstore as ax
from tests.conftest import save_tiny_model


def save_chat_model(folder, template, context):
    saved = save_tiny_model(folder, n_positions=context)
    Path(saved, "chat_template.jinja").write_text(template)
    return saved


def extractor(folder, **defaults):
    """Return a function that extracts into a store in this folder and gives the dataset. It keeps the last `notes`."""

    def extract(inputs, name="a", template_text=None, **options):
        if template_text:
            options["chat_template"] = folder / "chat.jinja"
            options["chat_template"].write_text(template_text)
        extract.notes = ax.extract_activations(folder / "acts", inputs, name=name, **defaults | options).notes
        return None if options.get("dry_run") else ax.open_store(folder / "acts")[name]

    return extract


@functools.cache
def tokenizer_of(folder):
    return AutoTokenizer.from_pretrained(folder)


def template_ids(folder, messages, **options):
    return tokenizer_of(folder).apply_chat_template(messages, return_dict=False, **options)

"""Plain loops over Hugging Face models. They share no code with the product."""

import functools

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@functools.cache
def load(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return model.eval(), AutoTokenizer.from_pretrained(name)


def tokens(name, text, bos=True):
    model, tokenizer = load(name)
    return [model.config.bos_token_id] * bos + tokenizer(text, add_special_tokens=False)["input_ids"]


def activations(name, ids):
    """Every residual, attention-output and MLP-output hook of a GPT-2, for one sequence run alone."""
    model, found, handles = load(name)[0], {}, []

    def keep(hook, values):
        found[hook] = (values[0] if isinstance(values, tuple) else values)[0].double().numpy()

    for layer, block in enumerate(model.transformer.h):
        at = f"blocks.{layer}.hook_"
        for site, module in {"resid_pre": block, "resid_mid": block.ln_2}.items():
            handles.append(module.register_forward_pre_hook(lambda _, x, hook=at + site: keep(hook, x)))
        for site, module in {"attn_out": block.attn, "mlp_out": block.mlp, "resid_post": block}.items():
            handles.append(module.register_forward_hook(lambda _, x, y, hook=at + site: keep(hook, y)))
    with torch.no_grad():
        model.transformer(torch.tensor([ids]))
    for handle in handles:
        handle.remove()
    return found


def rows(name, texts, hook, bos=True):
    """A (tokens, width) array for each text."""
    return [activations(name, tokens(name, text, bos))[hook] for text in texts]


def row_error(ours, theirs):
    """The largest distance between two rows, relative to the length of the true one."""
    return (np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max()


def mean_row_error(ours, theirs):
    return (np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).mean()

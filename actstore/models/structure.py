"""Which class of transformers runs a configuration, and where a model has its body and its blocks."""

import contextlib
from collections.abc import Iterator
from inspect import signature
from typing import Any

import torch
import transformers
from torch import nn


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """While transformers builds or tries a model: no bar or report of its own, and no random draw."""
    logging = transformers.utils.logging
    shown, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if shown:
            logging.enable_progress_bar()


def body_of(module: Any) -> Any:
    """The language model without its head, and without the vision tower of a multimodal model."""
    kind = type(module.config.get_text_config())
    models = (part for part in module.modules() if isinstance(part, transformers.PreTrainedModel))
    bodies = [one for one in models if type(one.config) is kind and "input_ids" in signature(one.forward).parameters]
    return bodies[-1] if bodies else module  # the innermost


def blocks_of(module: Any) -> nn.ModuleList | None:
    """The list of a language model's blocks, if it has one."""
    config = module.config.get_text_config()

    def lists(part: nn.Module) -> Iterator[nn.ModuleList]:
        if isinstance(part, _FirstBlocks) or (
            isinstance(part, nn.ModuleList) and len(part) == config.num_hidden_layers
        ):
            yield part
        for child in part.children():
            if not isinstance(child, transformers.PreTrainedModel) or type(child.config) is type(config):
                yield from lists(child)

    return next(lists(body_of(module)), None)


class _FirstBlocks(nn.ModuleList):
    """A list of blocks that has lost its end, and so cannot be told by its length."""


def cut_blocks(blocks: nn.ModuleList, depth: int) -> None:
    if depth < len(blocks):
        del blocks[depth:]
        blocks.__class__ = _FirstBlocks


def language_model_class(config: Any, auto_class: Any = transformers.AutoModel) -> Any:
    """Where transformers lists no class, as for the text of Mllama, it is the one that saved the checkpoint."""
    if type(config) not in auto_class._model_mapping:
        saved_by = getattr(transformers, (config.architectures or [""])[0], None)
        if getattr(saved_by, "config_class", None) is type(config):
            return saved_by
        raise ValueError(f"transformers has no {auto_class.__name__} for the type {config.model_type}")
    classes = auto_class._model_mapping[type(config)]
    return classes[0] if isinstance(classes, tuple | list) else classes


def config_for(model_class: Any, config: Any) -> Any:
    """The class for a multimodal checkpoint may be that of its text alone, as Qwen3.5's causal one is."""
    text = config.get_text_config()
    return text if model_class.config_class is type(text) else config

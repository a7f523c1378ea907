"""Loading a Hugging Face model: whole for generating, or lean for extracting."""

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from inspect import signature
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from actstore.errors import UsageError, listing
from actstore.models.files import tensor_kinds
from actstore.models.layers.linear import Arithmetic, Linear
from actstore.models.layers.weights import Embedding, Experts
from actstore.models.model import Model
from actstore.models.quantisation import widening_settings
from actstore.models.weights import require_used

_HALF = {"BF16": torch.bfloat16, "F16": torch.float16}
_MOST_WIDENED_BYTES = 2 << 30  # of float32 weights. A larger half-precision model is widened a layer at a time.
_ADAPTED_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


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


@contextlib.contextmanager
def loading(model: Model) -> Iterator[None]:
    """Like `quietly`, with a failure in our words."""
    try:
        with quietly():
            yield
    except (UsageError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a model's own code can raise anything
        raise model.unusable(error) from error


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


def _cut(blocks: nn.ModuleList, depth: int) -> None:
    if depth < len(blocks):
        del blocks[depth:]
        blocks.__class__ = _FirstBlocks


def config_of(model: Model) -> Any:
    return transformers.AutoConfig.from_pretrained(model.checkpoint, trust_remote_code=False)


def _class_of(model: Model, config: Any, with_head: bool) -> Any:
    """An adapter names its modules as they lie in the class that it was trained on."""
    adapter = model.adapter_config
    name = (adapter.get("auto_mapping") or {}).get("base_model_class") or _ADAPTED_CLASSES.get(
        adapter.get("task_type", "")
    )
    if name:
        chosen: Any = getattr(transformers, name, None)
        if not (isinstance(chosen, type) and (issubclass(chosen, transformers.PreTrainedModel) or "Auto" in name)):
            raise ValueError(f"its adapter was trained on {name}, which transformers does not have")
    elif not with_head and not adapter:
        chosen = transformers.AutoModel
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        chosen = transformers.AutoModelForCausalLM
    else:
        chosen = transformers.AutoModelForImageTextToText
    return language_model_class(config, chosen) if hasattr(chosen, "_model_mapping") else chosen


def language_model_class(config: Any, auto_class: Any = transformers.AutoModel) -> Any:
    """A few families, such as Emu3, have no class without a head."""
    if auto_class is transformers.AutoModel and type(config) not in auto_class._model_mapping:
        auto_class = transformers.AutoModelForCausalLM
    if type(config) not in auto_class._model_mapping:
        raise ValueError(f"transformers has no {auto_class.__name__} for the type {config.model_type}")
    classes = auto_class._model_mapping[type(config)]
    return classes[0] if isinstance(classes, tuple | list) else classes


def config_for(model_class: Any, config: Any) -> Any:
    """The class for a multimodal checkpoint may be that of its text alone, as Qwen3.5's causal one is."""
    text = config.get_text_config()
    return text if model_class.config_class is type(text) else config


def load_whole(model: Model) -> Any:
    """The model with its head and its adapter, in float32."""
    return _load(model, model.layers, True, torch.float32)[0]


def _load(model: Model, depth: int, with_head: bool, dtype: torch.dtype) -> tuple[Any, nn.ModuleList]:
    """The model and its blocks, of which those past `depth` are never read. Its config still counts them all."""
    blocks = nn.ModuleList()

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal blocks
        original.__init__(self, *args, **kwargs)
        blocks = blocks_of(self) or blocks
        if not model.adapter:  # which may have weights for any block
            _cut(blocks, depth)

    with loading(model):
        config = config_of(model)
        original = _class_of(model, config, with_head)
        config = config_for(original, config)
        if widening := widening_settings(model):
            config.quantization_config = widening
        shallow: Any = type(original.__name__, (original,), {"__init__": build, "__module__": original.__module__})
        # torch's fused attention has no soft cap, and transformers would leave it out without a word.
        attention = "eager" if model.config.get("attn_logit_softcapping") else None
        module, report = shallow.from_pretrained(
            model.checkpoint, config=config, dtype=dtype, attn_implementation=attention, output_loading_info=True
        )
        module.__class__ = original
        _require_weights(model, module, report["missing_keys"], with_head)
        require_used(model, _unused(module, blocks, report["unexpected_keys"]))
        if model.adapter:
            module = _merged(model, module)
            _cut(blocks, depth)
    return module.eval().requires_grad_(False), blocks


def _require_weights(model: Model, module: Any, missing: set[str], with_head: bool) -> None:
    """transformers makes up random values for the weights that a checkpoint lacks."""
    if with_head and module.get_output_embeddings() is None:
        raise ValueError("it has no head that predicts tokens")
    used = {id(weight) for weight in (module if with_head else body_of(module)).parameters()}
    lacking = [name for name, weight in module.named_parameters() if name in missing and id(weight) in used]
    if lacking := [name for name in lacking if "pooler" not in name]:
        raise UsageError(
            f"The checkpoint of {model.name} lacks {listing(lacking, 3)}. Save the whole model again with "
            "save_pretrained, and check that config.json belongs to it."
        )


def _unused(module: Any, blocks: nn.ModuleList, unexpected: Iterable[str]) -> list[str]:
    """Return those of the tensors that nothing took which lie in a loaded block, in the embeddings or in the head."""
    paths = {part: path for path, part in module.named_modules()}
    ends = [body_of(module).get_input_embeddings(), module.get_output_embeddings()]
    patterns = []
    for path in (paths[part] for part in [*blocks, *ends] if part in paths):
        # A checkpoint may name the wrappers around the language model, or leave them out.
        *outer, name = re.split(r"\.(?!\d)", path)
        wrappers = "|".join({*outer, module.base_model_prefix, "model", "language_model"})
        patterns.append(rf"(({wrappers})\.)*{re.escape(name)}\.")
    within = re.compile("|".join(patterns))
    return [name for name in unexpected if within.match(name)]


def _merged(model: Model, module: Any) -> Any:
    import peft

    if model.vocabulary_size != model.config["vocab_size"]:  # the adapter has all the rows
        module.resize_token_embeddings(model.vocabulary_size, mean_resizing=False)
    config = peft.LoraConfig.from_pretrained(str(model.adapter))
    config.task_type = config.task_type if config.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") else None
    with warnings.catch_warnings(action="ignore"):  # of the base model's path, and of what is checked below
        adapted = peft.get_peft_model(module, config)
        report = adapted.load_adapter(str(model.adapter), "default", torch_device="cpu")
        # With added tokens, peft saves a retrained table again under the names of its wrapper's parts.
        unexpected = [name for name in report.unexpected_keys if not re.search("modules_to_save|original_module", name)]
        if strays := [*unexpected, *report.missing_keys]:
            raise UsageError(
                f"The adapter {model.name} does not fit its base model: only one of them has {listing(strays, 2)}. "
                "Check base_model_name_or_path and task_type in its adapter_config.json."
            )
        _untie(adapted)
        return adapted.merge_and_unload()


def _untie(adapted: Any) -> None:
    """Give each adapted layer a weight of its own, or merging into a tied head would change the embeddings too."""
    from peft.tuners.lora import LoraLayer

    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    for layer in (part.get_base_layer() for part in adapted.modules() if isinstance(part, LoraLayer)):
        if uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())


def load_lean(
    model: Model, depth: int, with_head: bool, dtype: torch.dtype, device: torch.device
) -> tuple[Any, nn.ModuleList]:
    """Return the model up to `depth`, and its blocks, on a device. It computes in float32, as Hugging Face's would.

    Its large weights are held in layers of ours, which can later multiply in `dtype`.
    """
    merges_exactly = not model.adapter or dtype != torch.float32
    stored = _stored_dtype(model) if merges_exactly else torch.float32
    module, blocks = _load(model, depth, with_head, stored)
    if stored != torch.float32:
        _restore_buffers(model, module)
    used = module if with_head else body_of(module)
    weights = sum(weight.numel() for weight in (used if with_head else blocks).parameters())
    arithmetic = Arithmetic(device, dtype, saves_memory=4 * weights > _MOST_WIDENED_BYTES)
    _replace_layers(used, model.vocabulary_size, arithmetic)
    used.to(device).float()
    return module, blocks


def _stored_dtype(model: Model) -> torch.dtype:
    """The half precision that all the weights are stored in, or else float32. config.json is often wrong about it."""
    with loading(model):
        floats = {kind for kind, _ in tensor_kinds(model.weight_files).values() if "F" in kind}
    return _HALF.get(floats.pop(), torch.float32) if len(floats) == 1 else torch.float32


def _restore_buffers(model: Model, module: Any) -> None:
    """Constants such as Gemma's embedding scale were rounded to the weights' type. Take them from a float32 model."""
    if not any(buffer.dtype in _HALF.values() for buffer in module.buffers()):
        return
    from accelerate import init_empty_weights  # type: ignore[import-untyped]

    with loading(model), init_empty_weights(include_buffers=False):
        twin = type(module)._from_config(config_for(type(module), config_of(model)), dtype=torch.float32)
    saved, exact = module.state_dict().keys(), dict(twin.named_buffers())
    for name, buffer in module.named_buffers():
        if buffer.dtype in _HALF.values():
            buffer.data = buffer.float() if name in saved else exact[name]


def _replace_layers(root: nn.Module, vocabulary: int, arithmetic: Arithmetic) -> None:
    """One at a time, so that the weights are never held twice."""
    for name in [name for name, _ in root.named_modules()]:
        with contextlib.suppress(AttributeError):  # it lay within a module that has been replaced
            part: Any = root.get_submodule(name)
            if type(part) is Conv1D:
                root.set_submodule(name, Linear(part.weight.data.T, part.bias.data, arithmetic))
            elif type(part) is nn.Linear or type(part).__name__ == "FalconLinear":
                bias = None if part.bias is None else part.bias.data
                root.set_submodule(name, Linear(part.weight.data, bias, arithmetic))
            elif type(part) is nn.Embedding and part.num_embeddings == vocabulary and part.max_norm is None:
                root.set_submodule(name, Embedding(part, arithmetic.device))
            elif name.endswith(".experts") and any(weight.ndim == 3 for weight in part.parameters(recurse=False)):
                root.set_submodule(name, Experts(part, arithmetic))

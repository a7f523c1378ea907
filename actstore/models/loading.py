"""Loading a Hugging Face model: whole for generating, or lean for extracting."""

import contextlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from actstore.errors import UsageError, listing
from actstore.models.devices import is_out_of_memory
from actstore.models.files import tensor_kinds
from actstore.models.layers.linear import Arithmetic, Linear
from actstore.models.layers.weights import Embedding, Experts
from actstore.models.model import Model
from actstore.models.quantisation import widening_settings
from actstore.models.structure import blocks_of, body_of, config_for, cut_blocks, language_model_class, quietly
from actstore.models.unused import in_layers, require_used

_HALF = {"BF16": torch.bfloat16, "F16": torch.float16}
_MOST_WIDENED_BYTES = 2 << 30  # of float32 weights. A larger half-precision model is widened a layer at a time.
_ADAPTED_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@contextlib.contextmanager
def loading(model: Model) -> Iterator[None]:
    """Like `quietly`, with a failure in our words."""
    try:
        with quietly():
            yield
    except Exception as error:  # a model's own code can raise anything
        if isinstance(error, UsageError | MemoryError) or is_out_of_memory(error):
            raise
        raise model.unusable(error) from error


def config_of(model: Model) -> Any:
    return transformers.AutoConfig.from_pretrained(model.checkpoint, trust_remote_code=False)


def _class_of(model: Model, config: Any, with_head: bool) -> Any:
    """An adapter names its modules as they lie in the class that it was trained on."""
    adapter = model.adapter_config
    named = (adapter.get("auto_mapping") or {}).get("base_model_class")
    name = named or _ADAPTED_CLASSES.get(adapter.get("task_type", ""))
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
        blocks_share_weights = any(re.search(r"\.\d+\.", name) for name in self.all_tied_weights_keys)
        if not model.adapter and not blocks_share_weights:  # an adapter may have weights for any block
            cut_blocks(blocks, depth)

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
        ends = [body_of(module).get_input_embeddings(), module.get_output_embeddings()]
        require_used(model, in_layers(report["unexpected_keys"], module, [*blocks, *ends]))
        if model.adapter:
            module = _merged(model, module)
        cut_blocks(blocks, depth)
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
    if rescale := getattr(body_of(module), "_rescale_layers", None):
        rescale()  # RWKV changes its weights at its first call, by when they would be in layers of ours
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
    saved = module.state_dict().keys()
    exact = dict(twin.named_buffers())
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

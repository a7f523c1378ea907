"""Loading a Hugging Face model: whole for generating, or lean for extracting."""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

from actstore.errors import UsageError, listing
from actstore.models.families import MASKED_ENCODERS
from actstore.models.model import Model
from actstore.models.products import Product, WideningLinear, linear_for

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
    """While transformers loads a model: no bar or report of its own, no random draw, and a failure in our words."""
    logging = transformers.utils.logging
    shown, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except (UsageError, torch.OutOfMemoryError):
        raise
    except (OSError, ValueError, KeyError, RuntimeError, ImportError, SafetensorError) as error:
        raise model.unusable(error) from error
    finally:
        logging.set_verbosity(verbosity)
        if shown:
            logging.enable_progress_bar()


def body_of(module: Any) -> Any:
    """The language model without its head, and without the vision tower of a multimodal model."""
    return getattr(module.base_model, "language_model", module.base_model)


def blocks_of(module: Any) -> nn.ModuleList | None:
    """The list of a language model's blocks, if it has one."""
    count = module.config.get_text_config().num_hidden_layers
    lists = (part for part in body_of(module).modules() if isinstance(part, nn.ModuleList) and len(part) == count)
    return next(lists, None)


def _config(model: Model) -> Any:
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
    if not hasattr(chosen, "_model_mapping"):
        return chosen
    if type(config) not in chosen._model_mapping:
        raise ValueError(f"transformers has no {chosen.__name__} for the type {config.model_type}")
    classes = chosen._model_mapping[type(config)]
    return classes[0] if isinstance(classes, tuple | list) else classes


def skeleton_of(model: Model) -> Any:
    """The model's modules, with no memory behind their weights."""
    with loading(model), torch.device("meta"):
        config = _config(model)
        return _class_of(model, config, with_head=False)._from_config(config)


def load_whole(model: Model) -> Any:
    """The model with its head and its adapter, in float32."""
    return _load(model, model.layers, True, torch.float32)[0]


@functools.lru_cache(maxsize=1)
def load_causal_model(model: Model, version: str) -> Any:
    """`load_whole`, kept for the next call. `version` is the model's, since a folder may be saved over."""
    return load_whole(model)


def _load(model: Model, depth: int, with_head: bool, dtype: torch.dtype) -> tuple[Any, nn.ModuleList]:
    """The model and its blocks, of which those past `depth` are never read. Its config still counts them all."""
    blocks = nn.ModuleList()

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal blocks
        original.__init__(self, *args, **kwargs)
        blocks = blocks_of(self) or blocks
        if not model.adapter:  # which may have weights for any block
            del blocks[depth:]

    with loading(model):
        config = _config(model)
        original = _class_of(model, config, with_head)
        shallow: Any = type(original.__name__, (original,), {"__init__": build, "__module__": original.__module__})
        # torch's fused attention has no soft cap, and transformers would leave it out without a word.
        attention = "eager" if model.config.get("attn_logit_softcapping") else None
        module, report = shallow.from_pretrained(
            model.checkpoint, config=config, dtype=dtype, attn_implementation=attention, output_loading_info=True
        )
        module.__class__ = original
        _require_weights(model, module, report["missing_keys"], with_head)
        if model.adapter:
            module = _merged(model, module)
            del blocks[depth:]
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

    config = peft.LoraConfig.from_pretrained(str(model.adapter))
    config.task_type = config.task_type if config.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") else None
    with warnings.catch_warnings(action="ignore"):  # of the base model's path, and of what is checked below
        adapted = peft.get_peft_model(module, config)
        report = adapted.load_adapter(str(model.adapter), "default", torch_device="cpu")
        if strays := [*report.unexpected_keys, *report.missing_keys]:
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
    """The model up to `depth`, and its blocks, on a device. Products are in `dtype`, and the rest in float32.

    Of a model whose modules are not known, everything is in float32: it may use a weight outside its module.
    """
    is_known = model.family is not None or model.config["model_type"] in MASKED_ENCODERS
    merges_exactly = not model.adapter or dtype != torch.float32
    stored = _stored_dtype(model) if is_known and merges_exactly else torch.float32
    module, blocks = _load(model, depth, with_head, stored)
    if stored != torch.float32:
        _restore_buffers(model, module)
    used = module if with_head else body_of(module)
    if is_known:
        _convert(used if with_head else blocks, dtype, device)
        for name, part in used.named_modules():
            if type(part) is nn.Embedding:  # only the rows that are looked up need widening
                part.register_forward_hook(lambda module, inputs, output: output.float())
            elif not _is_experts(name):
                for weight in part.parameters(recurse=False):
                    weight.data = weight.data.to(device).float() if weight.is_floating_point() else weight.data
    used.to(device)
    return module, blocks


def _stored_dtype(model: Model) -> torch.dtype:
    """The half precision that all the weights are stored in, or else float32. config.json is often wrong about it."""
    if model.weight_files[0].suffix != ".safetensors":
        return torch.float32
    kinds = set()
    with loading(model):
        for file in model.weight_files:
            with safe_open(file, "pt") as tensors:
                kinds |= {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
    floats = {kind for kind in kinds if "F" in kind}
    return _HALF.get(floats.pop(), torch.float32) if len(floats) == 1 else torch.float32


def _restore_buffers(model: Model, module: Any) -> None:
    """Constants such as Gemma's embedding scale were rounded to the weights' type. Take them from a float32 model."""
    from accelerate import init_empty_weights  # type: ignore[import-untyped]

    with loading(model), init_empty_weights(include_buffers=False):
        twin = type(module)._from_config(_config(model), dtype=torch.float32)
    saved, exact = module.state_dict().keys(), dict(twin.named_buffers())
    for name, buffer in module.named_buffers():
        if buffer.dtype in _HALF.values():
            buffer.data = buffer.float() if name in saved else exact[name]


def _convert(root: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Give each linear layer the device's best product, one at a time, so that the weights are never held twice."""
    is_large = 4 * sum(weight.numel() for weight in root.parameters()) > _MOST_WIDENED_BYTES
    for name in [name for name, part in root.named_modules() if type(part) in (nn.Linear, Conv1D)]:
        part: Any = root.get_submodule(name)
        weight, bias = part.weight.data, None if part.bias is None else part.bias.data.to(device, dtype)
        weight = weight.to(device) if isinstance(part, Conv1D) else weight.to(device).T
        if is_large and dtype == torch.float32 and weight.dtype != dtype:
            root.set_submodule(name, Product(WideningLinear(weight, bias), dtype))
        else:
            root.set_submodule(name, Product(linear_for(device)(weight.to(dtype), bias), dtype))
    for name, experts in root.named_modules():
        if _is_experts(name):
            experts.to(device, dtype)
            experts.register_forward_pre_hook(lambda module, inputs: (inputs[0].to(dtype), *inputs[1:]))


def _is_experts(name: str) -> bool:
    """The weights of a mixture of experts are stacked in one module, which multiplies them itself."""
    return name.endswith(".experts")

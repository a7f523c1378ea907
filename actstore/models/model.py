"""A model's files, identity and tokenizer, found without loading torch or the weights."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from actstore.errors import UsageError

DEFAULT_MODEL = "gpt2"
GPT2_ACTIVATIONS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "none"}  # to torch's approximations

_SMALL_FILES = ["config.json", "generation_config.json", "token*", "special_tokens_map.json", "vocab*", "merges.txt"]
_WEIGHT_FILES = (["model*.safetensors", "model.safetensors.index.json"], ["pytorch_model*.bin", "*.bin.index.json"])
_GPT2_DEFAULTS = {
    "n_layer": 12,
    "n_head": 12,
    "n_embd": 768,
    "n_positions": 1024,
    "vocab_size": 50257,
    "bos_token_id": 50256,
    "eos_token_id": 50256,
    "layer_norm_epsilon": 1e-5,
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


@dataclass(frozen=True)
class Model:
    name: str  # on the Hugging Face Hub, or an absolute path
    folder: Path

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The configuration, with GPT-2's names for the sizes whatever the architecture."""
        try:
            written = json.loads((self.folder / "config.json").read_bytes())
            if written.get("model_type") == "gpt2":  # transformers takes seconds to import
                return {**_GPT2_DEFAULTS, **written}
            from transformers import AutoConfig

            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False).get_text_config()
            return {
                "model_type": config.model_type,
                "n_layer": config.num_hidden_layers,
                "n_head": getattr(config, "num_attention_heads", 0),
                "n_embd": config.hidden_size,
                "n_positions": getattr(config, "max_position_embeddings", 2048),
                "vocab_size": config.vocab_size,
                "bos_token_id": getattr(config, "bos_token_id", None),
                "eos_token_id": getattr(config, "eos_token_id", None),
            }
        except (OSError, ValueError, AttributeError) as error:
            raise self.unusable(error) from error

    @property
    def layers(self) -> int:
        return int(self.config["n_layer"])

    @property
    def heads(self) -> int:
        return int(self.config["n_head"])

    @property
    def width(self) -> int:
        return int(self.config["n_embd"])

    @property
    def context(self) -> int:
        return int(self.config["n_positions"])

    @property
    def vocabulary_size(self) -> int:
        return int(self.config["vocab_size"])

    @property
    def bos(self) -> int:
        """The token put before a text. A model without a BOS gets its EOS, as in TransformerLens."""
        for token in (self.config.get("bos_token_id"), self.config.get("eos_token_id")):
            if isinstance(token, int) and token < self.vocabulary_size:
                return token
        raise UsageError(f"{self.name} has no BOS token in its config.json. Pass --no-bos.")

    @property
    def ends(self) -> set[int]:
        """The tokens that end a generated text."""
        ends = self.config.get("eos_token_id")
        return set(ends) if isinstance(ends, list) else {ends} if isinstance(ends, int) else set()

    @property
    def weight_files(self) -> list[Path]:
        return _weight_files(self.folder)

    @property
    def is_plain_gpt2(self) -> bool:
        """Whether its weights can be read by GPT-2's names, without transformers."""
        return bool(self.config["model_type"] == "gpt2" and self.weight_files[0].suffix == ".safetensors")

    @functools.cached_property
    def weights(self) -> str:
        """A digest of the weight files, the same for any copy of them."""
        return hashlib.sha256(" ".join(map(_digest, self.weight_files)).encode()).hexdigest()[:32]

    @property
    def identity(self) -> dict[str, Any]:
        """What a store and a vector record of it."""
        return {"name": self.name, "weights": self.weights, "layers": self.layers, "width": self.width}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Callers add the BOS themselves, so that there is never a second one. None if the model has no tokenizer."""
        if self.config["model_type"] == "gpt2" and (self.folder / "tokenizer.json").exists():
            tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        elif any(self.folder.glob("token*")) or any(self.folder.glob("vocab*")):
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False).backend_tokenizer
        else:
            return None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError(f"{self.name} has no tokenizer. Save one beside it, or pass token ids from Python.")
        return self.tokenizer

    def encode(self, texts: list[str]) -> list[Any]:
        tokenizer = self.require_tokenizer()
        try:
            return list(tokenizer.encode_batch(texts, add_special_tokens=False))
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"The tokenizer of {self.name} cannot read a text: {error}. Check the input.") from None

    def decode(self, ids: list[int]) -> str:
        return str(self.require_tokenizer().decode(ids, skip_special_tokens=False))

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """Generated tokens as they read after their prompt, which may decide whether they start with a space."""
        return self.decode([*prompt, *(token for token in new if token not in self.ends)])[len(self.decode(prompt)) :]

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        """Each token as it reads in the middle of a text, by id."""
        if self.tokenizer is None:
            return [f"<{token}>" for token in range(self.vocabulary_size)]
        # Some tokenizers drop the space before a text's first token, so each is decoded behind another.
        pairs = [[0, token] for token in range(self.vocabulary_size)]
        lead = len(self.decode([0]))
        return [text[lead:] for text in self.tokenizer.decode_batch(pairs, skip_special_tokens=False)]

    def unusable(self, error: Exception) -> UsageError:
        reason = str(error).partition("\n")[0]
        return UsageError(f"Cannot load {self.name}: {reason:.300}. Name a language model that TransformerLens runs.")


def find_model(name: str, *, download: bool = True) -> Model:
    """A checkpoint folder, or `NAME` or `NAME@REVISION` on the Hugging Face Hub. The local cache comes first."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        if not _weight_files(folder):
            raise UsageError(f"{name} has no model.safetensors. Save the model there with save_pretrained.")
        return Model(str(folder.resolve()), folder.resolve())
    if folder.is_absolute() or name.startswith(".") or len(folder.parts) > 2:
        raise UsageError(f"Cannot find the model {name!r}: it is no folder with a config.json. Name one with --model.")
    # The short names that TransformerLens users type
    name = re.sub(r"^pythia-", "EleutherAI/pythia-", re.sub(r"^gpt2-small$", "gpt2", name))
    reason = "it has no weights"
    for offline in (True, False) if download else (True,):
        for weights in _WEIGHT_FILES:
            try:
                folder = _snapshot(name, [*_SMALL_FILES, *weights], offline)
            except Exception as error:  # the Hub's client raises its own errors, and those of its HTTP library
                reason = re.split(r"\n|\. | \(Request ID", str(error))[0].rstrip(".")
                break
            if _weight_files(folder) and (folder / "config.json").exists():
                return Model(name, folder)
    raise UsageError(
        f"Cannot find the model {name!r} ({textwrap.shorten(reason, 160)}). Give its name on huggingface.co, "
        "such as gpt2 or EleutherAI/pythia-70m, or a checkpoint's folder."
    )


def _snapshot(name: str, files: list[str], offline: bool) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    return Path(
        snapshot_download(repository, revision=revision or None, allow_patterns=files, local_files_only=offline)
    )


def _weight_files(folder: Path) -> list[Path]:
    """A checkpoint's weights, or nothing while a download of them is unfinished."""
    for pattern, _ in _WEIGHT_FILES:
        files = sorted(folder.glob(pattern))
        shards = re.search(r"-of-(\d+)\.", files[0].name) if files else None
        if files and (shards is None or int(shards[1]) == len(files)):
            return files
    return []


def _digest(file: Path) -> str:
    if re.fullmatch("[0-9a-f]{64}", blob := file.resolve().name):
        return blob  # the Hub's cache names a large file by its SHA-256
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()

"""A model's files, identity and tokenizer, found without loading torch or the weights."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from actstore.errors import UsageError, first_line, flag, message_of
from actstore.models import files
from actstore.models.configs import read_configs, rope_switches
from actstore.models.identity import settings_of, tokenizer_digest
from actstore.records import ModelRecord, is_encoder

DEFAULT_MODEL = "gpt2"
GPT2_ACTIVATIONS = {"gelu_new": "tanh_gelu", "gelu_pytorch_tanh": "tanh_gelu", "gelu": "gelu"}  # to our names

_TOKEN_TABLE = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.(base_layer\.)?weight$")


@dataclass(frozen=True)
class Model:
    name: str  # on the Hugging Face Hub, or an absolute path
    folder: Path  # has the tokenizer, and the weights unless they are a base model's
    base: Path | None = None  # the model that the adapter changes
    adapter: Path | None = None

    @property
    def checkpoint(self) -> Path:
        """The folder of the weights and their config.json."""
        return self.base or self.folder

    @functools.cached_property
    def _settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The whole configuration, and that of the language model in it."""
        try:
            return read_configs(self.checkpoint)
        except Exception as error:  # transformers checks a configuration with errors of many kinds
            raise self.unusable(error) from error

    @property
    def config(self) -> dict[str, Any]:
        """The language model's configuration, with GPT-2's names for the sizes whatever the architecture."""
        return self._settings[1]

    @functools.cached_property
    def adapter_config(self) -> dict[str, Any]:
        return _read_json(self.adapter / files.ADAPTER_CONFIG) if self.adapter else {}

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self._settings[0].get("is_encoder_decoder"))

    @functools.cached_property
    def is_encoder(self) -> bool:
        """Whether a token sees those after it, as in BERT."""
        return not self.is_encoder_decoder and is_encoder(self.config)

    @property
    def rope_switches(self) -> list[int]:
        return rope_switches(self.config)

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
    def hidden_units(self) -> int:
        """Of one block's MLP."""
        return int(self.config["n_inner"] or 4 * self.width)

    @functools.cached_property
    def _layout(self) -> tuple[int, tuple[int, ...]]:
        """What only its modules show: how many positions no token gets, and its breaks."""
        if self.config["model_type"] == "gpt2" or self.is_encoder_decoder:
            return 0, ()
        from transformers import AutoConfig

        from actstore.models.anatomy import anatomy_of

        anatomy = anatomy_of(AutoConfig.from_pretrained(self.checkpoint, trust_remote_code=False))
        return anatomy.reserved_positions, anatomy.breaks

    @property
    def context(self) -> int:
        """The most tokens in a sequence, or NO_LIMIT."""
        return int(self.config["n_positions"]) - self._layout[0]

    @property
    def breaks(self) -> tuple[int, ...]:
        """The blocks whose input is not the output of the block before."""
        return self._layout[1]

    @functools.cached_property
    def vocabulary_size(self) -> int:
        """The rows of its embeddings. An adapter that was trained with added tokens brings a table of its own."""
        if self.adapter and (weights := files.adapter_weights(self.adapter)):
            try:
                kinds = files.tensor_kinds([weights])
            except Exception as error:  # the library raises nothing narrower
                raise self.unusable(error) from error
            for name, (_, shape) in kinds.items():
                if _TOKEN_TABLE.search(name):
                    return shape[0]
        return int(self.config["vocab_size"])

    @property
    def quantisation(self) -> dict[str, Any]:
        """How its weights were quantised. Empty if they were not."""
        return dict(self._settings[0].get("quantization_config") or self.config.get("quantization_config") or {})

    @property
    def bos(self) -> int:
        """The token put before a text. A model without a BOS gets its EOS, which parts documents in training."""
        for token in (self.config.get("bos_token_id"), self.config.get("eos_token_id")):
            if isinstance(token, int) and token < self.vocabulary_size:
                return token
        raise UsageError(f"{self.name} has no BOS token in its config.json. Pass {flag('no_bos', True)}.")

    @functools.cached_property
    def ends(self) -> set[int]:
        """The tokens that end a generated text. A chat model often names its turn's end in generation_config.json."""
        generation = (_read_json(folder / "generation_config.json") for folder in {self.checkpoint, self.folder})
        named = [config.get("eos_token_id") for config in (*self._settings, *generation)]
        tokens = (token for ends in named for token in (ends if isinstance(ends, list) else [ends]))
        return {token for token in (*tokens, self.special_token("eos_token")) if isinstance(token, int)}

    @functools.cached_property
    def tokenizer_settings(self) -> dict[str, Any]:
        older, newer = (self.folder / name for name in ("special_tokens_map.json", "tokenizer_config.json"))
        return _read_json(older) | _read_json(newer)

    def special_token(self, role: str) -> int | None:
        """Return the id of the token that the tokenizer's files name as `bos_token`, say."""
        name = self.tokenizer_settings.get(role)
        if isinstance(name, dict):
            name = name.get("content")
        return self.tokenizer.token_to_id(name) if isinstance(name, str) and self.tokenizer else None

    @property
    def weight_files(self) -> list[Path]:
        return files.weight_files(self.checkpoint)

    @property
    def is_plain_gpt2(self) -> bool:
        """Whether its weights can be read by GPT-2's names, without transformers."""
        is_gpt2 = self.config["model_type"] == "gpt2" and not self.is_encoder and not self.quantisation
        return is_gpt2 and not self.adapter and self.weight_files[0].suffix == ".safetensors"

    @functools.cached_property
    def weights(self) -> str:
        """A digest of the weight files and the adapter's, the same for any copy of them."""
        return _joined(self._digests.values())

    @functools.cached_property
    def _digests(self) -> dict[Path, str]:
        adapter = self.adapter and files.adapter_weights(self.adapter)
        weights = [*self.weight_files, adapter] if adapter else self.weight_files
        with ThreadPoolExecutor() as pool:
            return dict(zip(weights, pool.map(files.digest, weights), strict=True))

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What a store and a vector record of it: all that decides its values."""
        config = {"is_causal": True, **self._settings[0]}  # any decoder obeys it, though few name it
        xet_weights = _joined(files.xet_hash(file) or digest for file, digest in self._digests.items())
        return {
            "name": self.name,
            "commit": None if Path(self.name).is_absolute() else files.commit_of(self.adapter or self.folder),
            "weights": self.weights,
            "xet_weights": None if xet_weights == self.weights else xet_weights,
            "layers": self.layers,
            "width": self.width,
            "breaks": self.breaks or None,
            "tokenizer": tokenizer_digest(self.tokenizer) if self.tokenizer else None,
            "config": settings_of(config, self.adapter_config),
        }

    @property
    def record(self) -> ModelRecord:
        return ModelRecord(**self.identity)

    @property
    def version(self) -> str:
        """A key for a cache of loaded models, since a folder may be saved over."""
        return json.dumps([self.weights, settings_of(self._settings[0], self.adapter_config)])

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Callers add the BOS themselves, so that there is never a second one. None if the model has no tokenizer."""
        if not _has_tokenizer(self.folder):
            return None
        is_gpt2 = self.config["model_type"] == "gpt2"
        try:
            if is_gpt2 and (self.folder / "tokenizer.json").exists():
                tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
            else:
                from transformers import AutoTokenizer

                tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False).backend_tokenizer
        except Exception as error:  # the library raises nothing narrower
            reason = first_line(error)
            raise UsageError(f"Cannot load the tokenizer of {self.name}: {reason:.300}. Save it again.") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @property
    def known_tokens(self) -> int:
        """How many tokens both it and its tokenizer have. Some models pad their embeddings with more rows."""
        return min(self.tokenizer.get_vocab_size(), self.vocabulary_size) if self.tokenizer else self.vocabulary_size

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError(f"{self.name} has no tokenizer. Save one beside it, or pass token ids from Python.")
        return self.tokenizer

    def encode(self, texts: list[str]) -> list[Any]:
        tokenizer = self.require_tokenizer()
        try:
            encoded = list(tokenizer.encode_batch(texts, add_special_tokens=False))
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"The tokenizer of {self.name} cannot read a text: {error}. Check the input.") from None
        self.require_embedded(max((max(one.ids, default=0) for one in encoded), default=0))
        return encoded

    def require_embedded(self, token: int) -> None:
        """Refuse a token that was added to the tokenizer and not to the model."""
        if token >= self.vocabulary_size:
            raise UsageError(
                f"A text has the token {self.require_tokenizer().id_to_token(token)!r:.80}, which the tokenizer of "
                f"{self.name} knows and its {self.vocabulary_size:,} embeddings lack. Take it out of the texts, or "
                "save the model again after resize_token_embeddings."
            )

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
        reason = first_line(error)
        return UsageError(f"Cannot load {self.name}: {reason:.300}. Check its files, or choose another model.")


def find_model(name: str, *, download: bool = True, commit: str | None = None) -> Model:
    """A model or a LoRA adapter: its folder, or `NAME` or `NAME@REVISION` on the Hugging Face Hub.

    A `commit` that was recorded for the name is preferred, since a branch may have moved since.
    """
    if commit and not Path(name).is_absolute():
        with contextlib.suppress(UsageError):  # a cache may hold the same weights under another commit
            return dataclasses.replace(find_model(f"{name.partition('@')[0]}@{commit}", download=download), name=name)
    name, folder = files.find_folder(name, download)
    if not (folder / files.ADAPTER_CONFIG).is_file() or not files.adapter_weights(folder):
        return Model(name, folder)
    config = _read_json(folder / files.ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA" or config.get("layer_replication") or config.get("alora_invocation_tokens"):
        raise UsageError(
            f"{name} is not a LoRA adapter that can be merged into its base model's weights. Merge it with peft if "
            "you can, and give the folder of the merged model."
        )
    if (folder / "config.json").is_file() and files.weight_files(folder):
        return Model(name, folder, folder, folder)
    base_name = config.get("base_model_name_or_path")
    revision = config.get("revision")
    if not base_name or not isinstance(base_name, str):
        raise UsageError(f"{name} names no base model. Set base_model_name_or_path in its {files.ADAPTER_CONFIG}.")
    try:
        is_on_hub = revision and not Path(base_name).is_dir()
        _, base = files.find_folder(f"{base_name}@{revision}" if is_on_hub else base_name, download)
    except UsageError as error:
        where = f"{name} is an adapter for the model that base_model_name_or_path names in its {files.ADAPTER_CONFIG}"
        raise type(error)(f"{where}. {message_of(error)}") from None
    if not files.weight_files(base):
        raise UsageError(f"{name} is an adapter for another adapter, {base_name}. Merge that one with peft first.")
    return Model(name, folder if _has_tokenizer(folder) else base, base, folder)


def recorded_model(record: ModelRecord, instead: object = None) -> Model:
    """Return the model of a store or a vector at its recorded commit, or the one that the user names instead."""
    return find_model(str(instead)) if instead else find_model(record.name, commit=record.commit)


def _joined(digests: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]


def _has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("token*")) or any(folder.glob("vocab*"))


def _read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{file} is not a JSON object: {error}. Correct it, or save the model again.") from None

"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import hashlib
import json
import re
import textwrap
import time
from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open

from actstore.errors import StorageError, UsageError, flag

ADAPTER_CONFIG = "adapter_config.json"

_NEEDED = ["config.json", "generation_config.json", "token*", "special_tokens_map.json", "vocab*", "merges.txt"]
_ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
_WEIGHTS = {"model*.safetensors": "model.safetensors.index.json", "pytorch_model*.bin": "pytorch_model.bin.index.json"}
_HASH = re.compile("[0-9a-f]{64}")
_PAUSES = (1, 3, 9)  # seconds before each new try, while the Hub answers that it is busy or broken


class HubUnavailableError(UsageError, StorageError):
    """The Hub did not answer. A worker's task is tried again after it, as after any StorageError."""


def find_folder(name: str, download: bool) -> tuple[str, Path]:
    """The name that a store records for a model or an adapter, and its folder. The local cache comes first."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file():
        if not _is_whole(folder):
            wanted = "model.safetensors" if (folder / "config.json").is_file() else _ADAPTER_WEIGHTS[0]
            raise UsageError(f"{name} has no {wanted}, or lacks a shard. Save the model there with save_pretrained.")
        return str(folder.resolve()), folder.resolve()
    if folder.is_absolute() or name.startswith(".") or len(Path(name.partition("@")[0]).parts) > 2:
        raise UsageError(
            f"Cannot find the model {name!r}: it is no folder with a config.json. Name one with {flag('model')}."
        )
    # The short names that TransformerLens users type
    name = re.sub(r"^pythia-", "EleutherAI/pythia-", re.sub(r"^gpt2-small(?=@|$)", "gpt2", name))
    failure: Exception | None = None
    # The last try is for a machine without a network, whose cache may have all but the chat template.
    for offline, extra in ((True, ["chat_template*"]), (False, ["chat_template*"]), (True, [])):
        if not offline and not download:
            continue
        for weights, adapter in zip(_WEIGHTS.items(), _ADAPTER_WEIGHTS, strict=True):
            try:
                folder = _snapshot(name, [*_NEEDED, *extra, *weights, ADAPTER_CONFIG, adapter], offline)
            except Exception as error:  # the Hub's client raises its own errors, and those of its HTTP library
                failure = error if not offline or not download else failure
                break
            if _is_whole(folder):
                return name, folder
    raise _not_found(name, failure, asked_hub=download)


def _snapshot(name: str, files: list[str], offline: bool) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    pauses = list(_PAUSES)
    while True:
        try:
            return Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=files, local_files_only=offline)
            )
        except Exception as error:
            if not pauses or not _is_passing(error):
                raise
        time.sleep(pauses.pop(0))


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if the Hub answered."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _is_passing(error: Exception) -> bool:
    status = _status(error)
    return status is not None and (status in (408, 429) or status >= 500)


def _not_found(name: str, error: Exception | None, asked_hub: bool) -> UsageError:
    from huggingface_hub.errors import GatedRepoError

    log_in = "log in with `hf auth login`, or set HF_TOKEN, on every machine that runs the model"
    if isinstance(error, GatedRepoError):
        page = f"https://huggingface.co/{name.partition('@')[0]}"
        return UsageError(f"The model {name!r} is gated. Accept its terms at {page}, and then {log_in}.")
    reason = re.split(r"\n|\. | \(Request ID", str(error or "it has no weights"))[0].rstrip(".")
    start = f"Cannot find the model {name!r} ({textwrap.shorten(reason, 160)})."
    if asked_hub and error and (_is_passing(error) or (_status(error) is None and not isinstance(error, ValueError))):
        return HubUnavailableError(
            f"{start} The Hugging Face Hub cannot be reached, and the model is not in the local cache. Check its "
            "name and the network, or give a checkpoint's folder."
        )
    private = f" If it is private or gated, {log_in}." if _status(error) in (401, 403) else ""
    return UsageError(
        f"{start} Give its name on huggingface.co, such as gpt2 or EleutherAI/pythia-70m, or a checkpoint's "
        f"folder.{private}"
    )


def _is_whole(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).is_file() and adapter_weights(folder):
        return True
    return (folder / "config.json").is_file() and bool(weight_files(folder))


def adapter_weights(folder: Path) -> Path | None:
    return next((folder / name for name in _ADAPTER_WEIGHTS if (folder / name).is_file()), None)


def weight_files(folder: Path) -> list[Path]:
    """A checkpoint's weights, or nothing while a download of them is unfinished."""
    for pattern, index in _WEIGHTS.items():
        files = sorted(folder.glob(pattern))
        shards = [match for file in files if (match := re.search(r"-(\d+)-of-(\d+)\.", file.name))]
        if files and (not shards or _has_all(shards, folder / index)):
            return files
    return []


def _has_all(shards: list[re.Match[str]], index: Path) -> bool:
    try:
        return set(json.loads(index.read_bytes())["weight_map"].values()) <= {shard.string for shard in shards}
    except (OSError, ValueError, KeyError):  # shards count from 1, or from 0 as in gpt-oss
        return {int(shard[1]) for shard in shards} >= set(range(1, int(shards[0][2]) + 1))


def commit_of(folder: Path) -> str | None:
    """Return the commit of a folder in the Hub's cache."""
    return folder.name if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name) else None


def digest(file: Path) -> str:
    """Return the SHA-256 of a file, which the Hub's cache knows already.

    There a large file links to a blob that is named by it. That blob may link on, to one that is named by its Xet hash.
    """
    if file.is_symlink():
        blob = file.parent / file.readlink()
        if blob.parent.name == "blobs" and _HASH.fullmatch(blob.name):
            return blob.name
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def xet_hash(file: Path) -> str | None:
    """Return the name that a file has among the blobs that the Hub's cache shares between models, if it lies there."""
    blob = file.resolve()
    return blob.name if blob.parent.parent.name == "blobs" and _HASH.fullmatch(blob.name) else None


def tensor_kinds(weights: Iterable[Path]) -> dict[str, tuple[str, list[int]]]:
    """Return the type and the shape of each tensor in those of these files that are safetensors, from their headers."""
    kinds: dict[str, tuple[str, list[int]]] = {}
    for file in weights:
        if file.suffix == ".safetensors":
            with safe_open(file, "np") as tensors:
                parts = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
                kinds |= {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    return kinds

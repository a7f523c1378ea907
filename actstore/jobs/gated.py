"""On the head of a cluster that `ray up` made: whether workers will be let at the job's models, before any starts."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from actstore.errors import ClusterError
from actstore.jobs.on_gpus import runs_model_whole
from actstore.jobs.steps import Job, JobStep
from actstore.storage import open_storage
from actstore.store import stored_model

TOKEN_MOUNT = "~/.cache/huggingface/token"


def check_access(job: Job) -> None:
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    config = Path.home() / "ray_bootstrap_config.yaml"  # the cluster's file, as the autoscaler reads it
    text = config.read_text() if config.is_file() else ""
    mounts = (yaml.safe_load(text) or {}).get("file_mounts")
    if mounts is None:
        return
    has_token = "HF_TOKEN" in text or any(f"{TOKEN_MOUNT}/".startswith(f"{mount.rstrip('/')}/") for mount in mounts)
    for step, name in _hub_models(job):
        try:
            huggingface_hub.auth_check(name, token=None if has_token else False)
        except (GatedRepoError, RepositoryNotFoundError):
            advice = (
                f"Accept its terms at https://huggingface.co/{name}, with the account of the cluster's token."
                if has_token
                else f"If it is gated or private, mount {TOKEN_MOUNT} in cluster.yaml, and run `ray up` again."
            )
            raise ClusterError(f"{step.place}: the workers would not be able to download {name}. {advice}") from None
        except Exception:  # the Hub cannot be asked now. The step itself tries again, and explains
            continue


def _hub_models(job: Job) -> Iterator[tuple[JobStep, str]]:
    """Each model that is named on the Hub, with the first step that runs it."""
    seen = set()
    for step in job.steps:
        if not (step.name in ("extract", "sweep") or runs_model_whole(step)):
            continue
        stored = stored_model(open_storage(step.values["store"])) if "store" in step.values else None
        name = str(step.values.get("model") or (stored.name if stored else "")).partition("@")[0]
        if name and name not in seen and not Path(name).is_absolute():
            seen.add(name)
            yield step, name

"""cluster.yaml, read as `ray up` reads it. Nothing is started and no cloud is asked."""

import contextlib
import importlib.metadata
import json
import re
import subprocess
import tomllib
from unittest import mock

import pytest
import yaml

from tests.clusters import ROOT


@pytest.fixture
def config():
    """With Ray's defaults filled in, which is where a nightly build or an open dashboard would come from."""
    from ray.autoscaler._private.util import prepare_config

    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


def test_rays_validator_accepts_the_file_and_would_see_a_mistake(config):
    from jsonschema import ValidationError
    from ray.autoscaler._private.util import validate_config

    validate_config(config)
    config["available_node_types"]["gpu"]["min_worker"] = 0
    with pytest.raises(ValidationError, match="min_worker"):
        validate_config(config)


def test_gpus_scale_from_zero_and_the_head_tells_actstore_so(config):
    from actstore.runtime.placement import GROWS_LABEL

    workers = dict(config["available_node_types"])
    head = workers.pop(config["head_node_type"])
    assert "GPU" not in head["resources"]
    assert head["labels"] == {GROWS_LABEL: "gpu"}
    assert {worker["min_workers"] for worker in workers.values()} == {0}
    assert workers["gpu"]["resources"]["GPU"] == 1


@pytest.mark.parametrize("node", ["head", "worker"])
def test_each_node_gets_this_checkout_and_the_ray_that_is_tested(config, node):
    setup = "\n".join(config[f"{node}_setup_commands"])
    assert "ray[" not in setup  # as Ray's defaults would, for a nightly build
    assert "--constraint ~/actstore/constraints.txt boto3 --editable ~/actstore" in setup
    assert f"ray=={importlib.metadata.version('ray')}" in (ROOT / "constraints.txt").read_text().split()
    assert re.search(r"venv --python \d+\.\d+\.\d+ ", setup)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {"actstore", "pyproject.toml", "constraints.txt", project["readme"], *project["license-files"]}
    assert config["file_mounts"].items() >= {f"~/actstore/{name}": f"./{name}" for name in needed}.items()
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


def test_the_set_up_commands_work_a_second_time(config, tmp_path):
    """In miniature: each stand-in logs its call, and the Python of the venv has no pip and no uv, like the real one."""
    scripts = {
        "bin/aws": "",
        "bin/python3": "mkdir -p ~/uv/bin; cp ~/stand-ins/uv ~/uv/bin",
        "stand-ins/uv": 'if [ "$1" = venv ]; then mkdir -p ~/venv/bin; cp ~/stand-ins/python* ~/venv/bin; fi',
        "stand-ins/python": "exit 1",
        "stand-ins/python3": "exit 1",
    }
    for name, script in scripts.items():
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        file.write_text(f'#!/bin/sh\necho "{file.name} $1" >>~/calls\n{script}\n')
        file.chmod(0o755)
    (tmp_path / ".bashrc").touch()
    environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    for command in config["worker_setup_commands"] * 2:
        subprocess.run(["bash", "-c", f"source ~/.bashrc; {command}"], env=environment, check=True)

    first, second = ["aws s3", "python3 -m", "uv venv", "uv pip"], ["aws s3", "uv pip"]
    assert (tmp_path / "calls").read_text().splitlines() == first + second
    assert (tmp_path / ".bashrc").read_text().count("venv/bin") == 1


def test_the_dashboard_is_on_loopback_and_wants_a_token(config):
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(config["head_start_ray_commands"])) == ["127.0.0.1"]
    assert config["auth_mode"] == "token"


@pytest.mark.parametrize("is_mounted", [False, True])
def test_a_gated_model_is_checked_with_the_token_that_the_workers_will_have(is_mounted, tmp_path, monkeypatch):
    from huggingface_hub.errors import GatedRepoError

    from actstore.errors import ClusterError
    from actstore.jobs.gated import TOKEN_MOUNT, check_access
    from actstore.jobs.steps import read_job

    asked = []

    def auth_check(name, token):
        asked.append(name)
        if token is False and name == "meta/llama":
            raise GatedRepoError("gated", response=mock.Mock(headers={}))

    text = (ROOT / "cluster.yaml").read_text()
    assert f"# {TOKEN_MOUNT}: " in text
    text = text.replace(f"# {TOKEN_MOUNT}", TOKEN_MOUNT) if is_mounted else text
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(yaml.safe_load(text)))
    steps = "[analyze heads: {model: gpt2}, extract: {inputs: a.csv, name: a, model: meta/llama@main}]"
    (tmp_path / "job.yaml").write_text(f"store: acts\nsteps: {steps}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.auth_check", auth_check)
    refused = pytest.raises(ClusterError, match=r"step 2 .* download meta/llama\. .* mount ~/\.cache/huggingface/token")
    with contextlib.nullcontext() if is_mounted else refused:
        check_access(read_job(tmp_path / "job.yaml", {}))
    assert asked == ["gpt2", "meta/llama"]

import re

import pytest

from actstore.errors import ClusterError
from actstore.runtime import ray_internals
from tests.clusters import ROOT


def test_an_unknown_release_of_ray_is_refused(monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.610.0")
    with pytest.raises(
        ClusterError, match=r'^Ray 2\.610\.0 is installed, .* `pip install "ray\[default\]==2\.\d+\.\*"`'
    ):
        ray_internals.reread_token()


def test_a_renamed_name_is_noticed_before_ray_starts(monkeypatch, tmp_path):
    monkeypatch.delattr(name := "ray._private.node.Node.start_api_server")
    monkeypatch.setattr("ray.init", lambda **options: pytest.fail("Ray was started."))
    with pytest.raises(ClusterError, match=f"does not find {name} in it"):
        ray_internals.start_head(1, str(tmp_path))


def test_no_other_file_uses_rays_private_names():
    private = re.compile(r"\bray\._[a-z]|\b_do_request|\b_(node_ip_address|temp_dir|system_config|skip_env_hook)\b")
    users = [file.name for file in (ROOT / "actstore").rglob("*.py") if private.search(file.read_text())]
    assert users == ["ray_internals.py"]

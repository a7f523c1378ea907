import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings, strategies as st

import actstore as ax
from actstore.errors import ClusterError, IncompleteError
from actstore.runtime.head import is_running
from actstore.runtime.private import private_ray
from actstore.runtime.session import ray_session
from tests.clusters import ROOT, contents, eventually, hosts_in_use
from tests.runtime.analyses import answers, assert_same_answers
from tests.runtime.tap import Tap

pytestmark = pytest.mark.ray


def new_processes(before):
    return [process for process in psutil.Process().children(recursive=True) if process not in before]


def test_two_workers_write_the_store_that_one_process_writes(tmp_path, tiny, stories):
    options = {"name": "s", "model": tiny, "dtype": "float32", "shard_rows": 32, "limit": 10}
    ax.extract_activations(tmp_path / "here", stories, **options)
    summary = ax.extract_activations(tmp_path / "ray", stories, **options, workers=2)

    assert summary.records()[0]["documents"] == 10
    assert list(ax.open_store(tmp_path / "ray")["s"].select(pool="last").rows["document"]) == list(range(10))
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")


def test_a_texts_rows_do_not_depend_on_the_number_of_workers(tmp_path_factory, tiny):
    @settings(max_examples=8)
    @given(
        st.lists(st.text("ab é😀", min_size=1, max_size=12).filter(str.strip), min_size=1, max_size=12),
        st.sampled_from([16, 32, 64]),
        st.sampled_from(["all", "last", "mean"]),
    )
    def same_rows(texts, shard_rows, keep):
        folder = tmp_path_factory.mktemp("workers")
        options = {"name": "s", "model": tiny, "layers": 1, "dtype": "float32", "shard_rows": shard_rows, "keep": keep}
        for workers in (None, 1, 2):
            ax.extract_activations(folder / str(workers), iter(texts), **options, workers=workers)
        assert contents(folder / "1") == contents(folder / "2") == contents(folder / "None")

    with ray_session(2, None):
        same_rows()


def test_two_workers_give_the_answers_that_threads_give(store):
    on_threads = answers(store)
    with ray_session(2, None):  # or each analysis would start a Ray of its own
        assert_same_answers(answers(store, workers=2), on_threads)


def test_a_private_ray_stays_on_loopback_wants_a_token_and_leaves_nothing(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    environment, before = dict(os.environ), psutil.Process().children(recursive=True)
    with ray_session(1, None):
        import ray

        assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == str(Path.home())
        started = new_processes(before)
        assert hosts_in_use(started) == {"127.0.0.1"}
        raylet = next(process for process in started if process.name() == "raylet")
        home = Path(raylet.environ()["HOME"])
        assert (home / "ray_bootstrap_config.yaml").exists()
        assert raylet.environ()["RAY_AUTH_MODE"] == "token"

    assert not any(map(is_running, started))
    assert not home.exists()
    assert {n: v for n, v in os.environ.items() if n.startswith("RAY_AUTH") or n in environment} == environment


def test_a_ray_that_does_not_start_is_explained(monkeypatch, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho Traceback; echo no room for sockets; exit 1")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(ClusterError, match=r"start: no room for sockets\. Run without"), ray_session(1, None):
        pass


def test_a_start_that_times_out_is_tried_again(monkeypatch, tmp_path, capsys):
    slow = "echo Exception: The current node timed out during startup.; exit 1"
    ready = "printf 127.0.0.1:1 >~/draft; mv ~/draft ~/address; read line"
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nif mkdir {tmp_path}/tried; then {slow}; fi\n{ready}")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with private_ray(1) as started:
        assert started.address == "127.0.0.1:1"
    assert capsys.readouterr().err.count("Trying again.") == 1

    python.write_text(f"#!/bin/sh\n{slow}")
    with pytest.raises(ClusterError, match=r"timed out during startup\. Run without"), private_ray(1):
        pass
    assert capsys.readouterr().err.count("Trying again.") == 2


PROGRESS = ("Extracting", "Reading", "Tokeni", "Ray took too long")
ENDINGS = {
    "SIGINT": (130, "actstore: Interrupted."),
    "SIGTERM": (143, "actstore: Stopped by SIGTERM."),
    "SIGKILL": (-9, None),
    "raylet": (1, "actstore: Ray's raylet process on this machine has ended"),
}


@pytest.mark.parametrize("how", ENDINGS)
def test_an_ended_run_says_how_to_resume_and_leaves_nothing(tmp_path, tiny, stories, how):
    stories.to_csv(texts := tmp_path / "stories.csv", index=False)
    tap = Tap(tmp_path / "tap")
    tap.hold(from_part=3)
    # A shell starts a background program, as pytest may be, with Ctrl-C ignored.
    program = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); import actstore.__main__"
    arguments = ["extract", tmp_path / "acts", texts, "--name=s", f"--model={tiny}", "--shard-rows=64", "--workers=1"]
    environment = {**os.environ, **tap.environment, "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path / "tmp")}
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", program, *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as driver:
        try:
            eventually(lambda: tap.events("held") or driver.poll() is not None, "a worker to reach part 3")
            started = psutil.Process(driver.pid).children(recursive=True)
            raylet = next(process for process in started if process.name() == "raylet")
            home = Path(raylet.environ()["HOME"])
        except BaseException:
            driver.kill()
            raise
        if how == "raylet":
            raylet.kill()
        else:
            driver.send_signal(getattr(signal, how))
        said = driver.stdout.read()

    status, message = ENDINGS[how]
    assert driver.returncode == status, said
    if message is not None:
        lines = [line for line in said.splitlines() if line.strip() and not line.startswith(PROGRESS)]
        assert len(lines) <= 2, said
        assert lines[-1].startswith(message), said
        assert "run the same command again" in lines[-1]
        assert not home.exists()
        assert not [path for path in (tmp_path / "tmp").iterdir() if not path.name.startswith("torchinductor")]
    if how in ("SIGINT", "SIGTERM"):
        assert not any(map(is_running, started))
    eventually(lambda: not any(map(is_running, started)) and not home.exists(), "Ray's processes to end")
    with pytest.raises(IncompleteError, match=f" {len(tap.events('written'))} of "):
        ax.open_store(tmp_path / "acts")["s"].select(layers=[1]).to_numpy()
    for store in ("acts", "unbroken"):
        ax.extract_activations(tmp_path / store, texts, name="s", model=tiny, shard_rows=64)
    assert contents(tmp_path / "acts") == contents(tmp_path / "unbroken")

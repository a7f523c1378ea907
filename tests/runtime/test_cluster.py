"""Work on a cluster that this process has joined: a head and two nodes of one CPU."""

import functools
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from dask.delayed import delayed

import actstore as ax
from actstore import analyze
from actstore.errors import ClusterError, DamagedError, StorageError, UsageError
from actstore.extract.plan.sequences import Sequencer
from actstore.models.model import Model
from actstore.notes import note
from actstore.runtime.executor import Executor
from actstore.runtime.session import ray_session
from actstore.storage.opening import Folder
from tests.clusters import contents, eventually, hosts_in_use, running_cluster
from tests.models.test_checkpoints import add_tensors
from tests.runtime.analyses import answers, assert_same_answers
from tests.store.test_through import make_sae


@pytest.fixture(scope="module")
def joined():
    with running_cluster() as cluster:
        cluster.add(2)
        with ray_session(None, cluster.address):
            yield cluster


@pytest.fixture
def cluster(joined):
    """It is left as it was found."""
    import ray

    joined.tap.reset()
    yield joined
    joined.tap.reset()
    for node in joined.nodes[3:]:
        node.kill()
    eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 3, "the added nodes to leave")


@pytest.fixture
def extract(tmp_path, tiny, stories):
    def run(store, **options):
        ax.extract_activations(tmp_path / store, stories, name="s", model=tiny, shard_rows=32, **options)
        return contents(tmp_path / store)

    return run


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(1)
    yield pool.submit
    pool.shutdown(wait=False)


def on_workers(function, items, **options):
    from actstore.runtime.workers import map_on_workers

    return list(map_on_workers(function, items, **{"check": lambda: None, "device": "auto", "most": None, **options}))


def test_a_cluster_writes_the_store_that_one_process_writes(cluster, extract):
    assert extract("ray", address=cluster.address) == extract("here")
    parts = [event["part"] for event in cluster.tap.events("written")]
    assert sorted(parts) == list(range(max(parts) + 1))
    assert hosts_in_use([process for node in cluster.nodes for process in node.processes()]) == {"127.0.0.1"}


def test_workers_tokenise_a_large_input_into_the_same_store(cluster, tmp_path, tiny, stories, monkeypatch):
    def extract(store, **options):
        texts = iter(stories.to_dict("records"))
        ax.extract_activations(tmp_path / store, texts, name="s", model=tiny, template="Story: {text}", **options)
        return contents(tmp_path / store)

    monkeypatch.setattr("actstore.inputs.picking.BATCH_ROWS", 2)
    monkeypatch.setattr("actstore.extract.requests._BATCHES_BEFORE_THE_MODEL", 1)
    here = extract("here")
    monkeypatch.setattr("actstore.extract.plan.tokenising.CLUSTER_BYTES", 400)
    tokenise = Sequencer.__call__
    on_the_head = []

    def counting(self, documents, counts):
        on_the_head.append(len(documents.texts))
        return tokenise(self, documents, counts)

    monkeypatch.setattr(Sequencer, "__call__", counting)
    assert extract("ray", address=cluster.address) == here
    assert 0 < sum(on_the_head) < 10


def test_an_address_other_than_that_of_the_open_connection_is_refused(cluster, extract, tmp_path):
    port = cluster.address.rpartition(":")[2]
    for same in ("auto", f"localhost:{port}"):
        with ray_session(None, same):
            pass
    with pytest.raises(ClusterError, match=f"is 127.0.0.1:1, but .* already connected to the Ray at {cluster.address}"):
        extract("ray", address="127.0.0.1:1")
    assert not cluster.tap.events("written")


def test_statistics_alone_do_not_depend_on_where_they_were_taken(cluster, extract, tmp_path):
    extract("ray", keep="stats", address=cluster.address)
    extract("here", keep="stats")
    ours, theirs = (analyze.cosine(ax.open_store(tmp_path / store)["s"]).table for store in ("ray", "here"))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-12)


def test_a_cluster_steers_and_tallies_means_as_one_process_does(cluster, extract, store):
    vector = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])
    options = {"steer": vector, "steer_layers": 0, "mode": "ablate", "keep": "mean"}
    steered = extract("ray", address=cluster.address, **options)
    assert steered == extract("here", **options)
    shards = {content for key, content in extract("plain", keep="mean").items() if "1.hook_resid_post/c/" in key}
    assert shards
    assert shards.isdisjoint(steered.values())


def test_a_checkpoint_that_a_worker_refuses_leaves_nothing_in_the_store(cluster, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    add_tensors(model, "transformer.h.0.mlp.c_fc.SCB")
    with pytest.raises(UsageError, match="its architecture does not use"):
        ax.extract_activations(tmp_path / "acts", ["an elf"], name="s", model=model, address=cluster.address)
    assert not contents(tmp_path / "acts")


def test_a_cluster_reads_through_a_sparse_autoencoder(cluster, store, tmp_path):
    sae = make_sae(tmp_path / "sae")
    tokens = store["stories"].select(hooks="blocks.0.hook_resid_post", where="position > 0", keep_massive=True)
    vector = analyze.feature_vector(tokens.select(through=str(tmp_path / "sae")), address=cluster.address)
    expected = sae.encode(tokens.to_torch()).mean(dim=0)
    np.testing.assert_allclose(vector["blocks.0.hook_resid_post"], expected, atol=1e-6)


def test_a_passing_storage_error_is_retried(cluster, extract):
    cluster.tap.fail(part=2, times=2)
    assert extract("ray", address=cluster.address) == extract("here")
    assert len(cluster.tap.events("failed")) == 2


def test_a_lasting_storage_error_ends_the_run_with_its_own_message(cluster, extract, monkeypatch):
    from actstore.runtime.calls import RETRIED

    monkeypatch.setitem(RETRIED, "max_retries", 1)
    cluster.tap.fail(part=23, times=9)
    with pytest.raises(StorageError, match=r"^Cannot write part 23: the bucket is busy\.$"):
        extract("ray", address=cluster.address)
    assert len(cluster.tap.events("failed")) == 2


def test_a_users_mistake_on_a_worker_fails_at_once_with_its_own_message(cluster, tmp_path):
    def mistaken(item):
        with (tmp_path / "tries").open("a") as tries:
            tries.write("x")
        raise UsageError("The value is too large. Use float32.")

    with pytest.raises(UsageError, match=r"^The value is too large\. Use float32\.$") as caught:
        on_workers(mistaken, [0])
    assert type(caught.value) is UsageError
    assert (tmp_path / "tries").read_text() == "x"


def test_a_workers_note_reaches_the_user_once(cluster, capsys):
    on_workers(lambda item: note("The GPU ran out of memory."), range(4))
    assert capsys.readouterr().err.count("On a worker: The GPU ran out of memory.") == 1


def test_workers_caps_the_tasks_at_once(cluster):
    from actstore.runtime.workers import map_on_workers

    taken = []
    items = (taken.append(item) for item in range(20))
    results = map_on_workers(str, items, check=lambda: None, device="auto", most=1)
    assert [len(taken) for _ in results] == list(range(1, 21))


def test_a_store_that_the_nodes_do_not_see_is_refused_before_any_work(cluster, tmp_path, tiny, stories, monkeypatch):
    monkeypatch.chdir(tmp_path)  # so that the same name is another folder on the nodes
    monkeypatch.setattr("actstore.extract.extraction.open_storage", Folder)
    with pytest.raises(ClusterError, match=r"^Node .* cannot take part\. A worker does not see 's' in unshared\."):
        ax.extract_activations("unshared", stories, name="s", model=tiny, address=cluster.address)
    assert not cluster.tap.events("written")


def test_other_weights_on_a_node_are_refused(cluster, extract, tiny, other_tiny, monkeypatch):
    monkeypatch.setattr("actstore.extract.requests.find_model", lambda name: Model(other_tiny, Path(tiny)))
    with pytest.raises(ClusterError, match=r"cannot take part\. .* is not the store's model: its weights differ"):
        extract("ray", address=cluster.address)
    assert not cluster.tap.events("written")


def test_another_actstore_on_a_node_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("actstore.runtime.placement.source_digest", lambda: "0.1+abc")
    with pytest.raises(ClusterError, match=r"cannot take part\. .* the driver has 0\.1\+abc\. Install the same"):
        on_workers(str, [0])


def test_a_gpu_that_no_node_has_is_refused(cluster, extract):
    with pytest.raises(ClusterError, match="no node has a GPU"):
        extract("ray", address=cluster.address, device="cuda")


def test_a_cluster_that_grows_from_no_gpus_gets_one_worker_a_gpu(cluster, extract, background, capsys):
    said = []
    cluster.add(cpus=0, labels={"actstore/grows": "gpu"})
    cluster.tap.hold(from_part=0)
    run = background(extract, "ray", address=cluster.address, device="auto")
    eventually(lambda: said.append(capsys.readouterr().err) or "No node has a GPU now" in "".join(said), "the note")
    for count in (1, 2):
        cluster.add(cpus=4, gpus=1)
        eventually(lambda count=count: len(cluster.tap.holders()) >= count or run.done(), "the new node to work")
    on_gpu_nodes = {sum(node.runs(event["pid"]) for node in cluster.nodes[4:]) for event in cluster.tap.events("held")}
    cluster.tap.release()
    run.result()

    assert on_gpu_nodes == {1}
    workers = {(event["node"], event["pid"], event["gpus"]) for event in cluster.tap.events("written")}
    assert len(workers) == len({node for node, _, _ in workers}) == 2
    assert all(gpus and "," not in gpus for _, _, gpus in workers)


def test_each_gpu_has_one_process_at_a_time_through_failures(cluster, tmp_path):
    import ray

    def work(item):
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        (tmp_path / f"started-{gpu}").touch()
        while len(list(tmp_path.glob("started-*"))) < 2:
            time.sleep(0.05)
        if item in (5, 9) and not (tried := tmp_path / f"tried-{item}").exists():
            tried.write_text(str(os.getpid()))
            if item == 5:
                raise StorageError("The bucket is busy.")
            os._exit(1)
        return item, gpu, os.getpid()

    cluster.add(cpus=0, gpus=2)
    items, gpus, pids = zip(*on_workers(work, range(30), overlap=2), strict=True)

    assert sorted(items) == list(range(30))
    survivors = {(gpu, pid) for gpu, pid in zip(gpus, pids, strict=True)}
    survivors -= {(gpu, int((tmp_path / "tried-9").read_text())) for gpu in gpus}
    assert len(survivors) == len({gpu for gpu, _ in survivors}) == len({pid for _, pid in survivors}) >= 1
    eventually(lambda: ray.available_resources().get("GPU") == 2, "the GPUs to be free")


def test_a_node_that_cannot_use_its_gpu_takes_no_work(cluster, capsys):
    def work(item):
        time.sleep(0.2)
        return os.getpid()

    cluster.add(cpus=0, gpus=1, labels={"no-kernels": "yes"})
    with pytest.raises(ClusterError, match=r"^No node can use its GPU\. On .*: This torch has no kernels for the card"):
        on_workers(work, range(3))
    (sound,) = cluster.add(cpus=0, gpus=1)
    said = []

    def until_both_have_started():
        while "A GPU takes no work" not in "".join(said):
            said.append(capsys.readouterr().err)
            yield 0

    from actstore.runtime.workers import map_on_workers

    pids = map_on_workers(work, until_both_have_started(), check=lambda: None, device="auto", most=None)
    assert {sound.runs(pid) for pid in pids} == {True}


def test_a_launch_that_fails_ends_the_work_with_the_clouds_reason(cluster, background, capsys):
    from ray._raylet import GcsClient
    from ray.autoscaler.node_launch_exception import NodeLaunchException
    from ray.autoscaler.v2.instance_manager.node_provider import LaunchNodeError
    from ray.core.generated.autoscaler_pb2 import AutoscalingState, FailedInstanceRequest, PendingInstance

    from actstore.runtime.ray_internals import autoscaler_log

    def report(version, failures, starting=0):
        """As Ray's autoscaler does."""
        reason = f"launch failed with {LaunchNodeError('gpu', 1, 'id', 0)}"
        kind = {"ray_node_type_name": "gpu", "instance_type_name": "g6.2xlarge"}
        state = AutoscalingState(
            autoscaler_state_version=version,
            failed_instance_requests=[FailedInstanceRequest(**kind, failed_ts=at, reason=reason) for at in failures],
            pending_instances=[PendingInstance(**kind)] * starting,
        )
        GcsClient(cluster.address).report_autoscaling_state(state.SerializeToString())

    cause = NodeLaunchException("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded", None)
    autoscaler_log().write_text(f"INFO node_provider.py:1 -- Failed to launch 1 nodes of type gpu: {cause}\n")
    cluster.add(cpus=0, labels={"actstore/grows": "gpu"})
    report(1, [100])  # of an earlier job
    said, run = [], background(on_workers, str, [0])
    eventually(lambda: said.append(capsys.readouterr().err) or "No node has a GPU now" in "".join(said), "the note")
    report(2, [100, 200], starting=1)
    time.sleep(2.5)
    assert not run.done()
    report(3, [100, 200])
    with pytest.raises(ClusterError, match=r"could not start a g6\.2xlarge node: .*\(MaxSpotInstanceCountExceeded\)"):
        run.result()


def test_a_jobs_steps_that_run_the_model_go_to_a_gpu_worker(cluster, store, stories, tmp_path, monkeypatch):
    store.vectors["v"] = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])
    stories[:3].assign(text=["an elf", "a goal", "a spell"]).to_csv(tmp_path / "new.csv", index=False)
    (tmp_path / "job.yaml").write_text("""
store: acts
steps:
  - steer: {vector: v, prompts: An elf, layers: 1, max-new-tokens: 4, output: steered.csv}
  - classify: {vector: v, inputs: new.csv, layers: 1}
""")
    here = ax.run_job(tmp_path / "job.yaml").details["results"]
    (tmp_path / "steered.csv").unlink()
    cluster.add(cpus=0, gpus=1)
    monkeypatch.delattr("actstore.models.model.Model.identity")  # so this process can open no model
    there = ax.run_job(tmp_path / "job.yaml", address=cluster.address).details["results"]
    for ours, theirs in zip(here, there, strict=True):
        pd.testing.assert_frame_equal(ours.table, theirs.table, rtol=1e-4)
    assert ax.Result.load(tmp_path / "steered.csv").made_by == here[0].made_by


def test_losing_the_last_gpu_is_explained_and_then_given_up_on(cluster, background, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("actstore.runtime.placement.PATIENCE_SECONDS", 3)
    (node,) = cluster.add(gpus=1)

    def endless(item):
        (tmp_path / "started").touch()
        os.read(os.pipe()[0], 1)

    run = background(on_workers, endless, [0])
    eventually(lambda: (tmp_path / "started").exists() or run.done(), "the task to start")
    node.kill()
    with pytest.raises(ClusterError, match=r"^No node has a GPU any more\. Add one"):
        run.result()
    assert "No node has a GPU now. Waiting for one to join." in capsys.readouterr().err


def test_threads_ray_and_a_users_dask_client_give_the_same_answers(cluster, store):
    from distributed import Client, get_task_stream
    from huggingface_hub import close_session

    close_session()  # a test that downloaded a model has left its connection open in this process
    on_threads, before = answers(store), psutil.Process().children(recursive=True)
    on_ray = answers(store, address=cluster.address)
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", scheduler_kwargs=no_dashboard),
        get_task_stream() as stream,
    ):
        on_client = answers(store)
        started = [process for process in psutil.Process().children(recursive=True) if process not in before]
        assert hosts_in_use([psutil.Process(), *started]) == {"127.0.0.1"}

    assert stream.data
    assert_same_answers(on_ray, on_threads)
    assert_same_answers(on_client, on_threads)


def test_dask_tasks_run_on_the_nodes_and_outlast_a_storage_error(cluster, tmp_path):
    def leaf(number):
        if not (tried := tmp_path / str(number)).exists():
            tried.touch()
            raise StorageError("The bucket is busy.")
        return [os.getpid()]

    leaves = [delayed(functools.partial(leaf, number))() for number in range(3)]
    where = {"workers": None, "address": cluster.address}
    (pids,) = Executor(**where).compute([delayed(sum)(leaves, [])], leaves, label="Testing", check=lambda: None)
    assert [sum(node.runs(pid) for node in cluster.nodes[1:]) for pid in pids] == [1, 1, 1]


def test_a_damaged_shard_is_named_from_a_scan_on_ray(cluster, store):
    (shard,) = Path(store.location).glob("data/**/blocks.1.hook_resid_post/c/1/0")
    shard.write_bytes(b"")
    with pytest.raises(DamagedError, match="c/1/0") as caught:
        analyze.cosine(store["stories"], address=cluster.address)
    assert type(caught.value) is DamagedError
    assert ax.verify(store.location, address=cluster.address).failed
    assert not ax.verify(store.location, repair=True, address=cluster.address).failed

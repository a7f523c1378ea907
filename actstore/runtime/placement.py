"""What a worker asks of a Ray cluster, and the checks of its nodes before work starts."""

import functools
import hashlib
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actstore.background import usable_cores
from actstore.errors import ActstoreError, ClusterError, flag, message_of
from actstore.notes import note
from actstore.runtime.launches import Launches
from actstore.runtime.session import private_workers, require_local_ray_alive
from actstore.version import __version__

GROWS_LABEL = "actstore/grows"  # on the head: "gpu" or "cpu". Ray does not tell a driver what its autoscaler can start
PATIENCE_SECONDS = 120  # for a cluster that has lost all its workers, and cannot start more

_REMINDER_SECONDS = 120
_MOST_CORES = 4  # of a CPU worker: more workers would each hold a model, and more threads would scale worse


@dataclass(frozen=True)
class Placement:
    cpus: float
    gpus: float
    threads: int | None  # None leaves torch's own choice
    private: bool = False

    def fits(self, resources: dict[str, float]) -> int:
        """How many such workers a node holds."""
        needs = {"CPU": self.cpus, "GPU": self.gpus}
        return int(min(resources.get(name, 0) / need + 1e-6 for name, need in needs.items() if need))

    def __str__(self) -> str:
        return "a GPU" if self.gpus else "a CPU" if self.cpus == 1 else f"{self.cpus:g} CPUs"


class Room:
    """How many workers the cluster holds now. While it holds none, this says so, and in the end gives up."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._slots, self._looked, self._said = 0, -math.inf, -math.inf
        self._had_room = time.monotonic()
        self._launches = None if placement.private else Launches()
        self._unusable = Counter[str]()  # by node: places for a worker whose GPU does not work
        self._fault = ""

    def give_up_place(self, node: str, fault: str) -> None:
        """Count one place on a node as lost. If that was the last one, `slots` raises with the fault."""
        self._unusable[node] += 1
        self._fault, self._looked = fault, -math.inf

    def slots(self) -> int:
        require_local_ray_alive()
        if (now := time.monotonic()) - self._looked > 1:
            places = Counter({node["NodeID"]: self._placement.fits(node["Resources"]) for node in live_nodes()})
            self._slots, self._looked = (places - self._unusable).total(), now
            if self._slots:
                self._had_room, self._said = now, -math.inf
            elif places.total():  # an autoscaler would only start more nodes like these
                raise ClusterError(f"No node can use its GPU. {self._fault}")
            else:
                self._explain(now)
        return self._slots

    def _explain(self, now: float) -> None:
        need, grows = self._placement, can_grow("GPU" if self._placement.gpus else "CPU")
        if self._launches is not None:
            self._launches.require_hope()
        if not grows and now - self._had_room > PATIENCE_SECONDS:
            raise ClusterError(f"No node has {need} any more. Add one, and run the command again to resume.")
        if now - self._said > _REMINDER_SECONDS:
            self._said = now
            awaited = "the autoscaler to start one; `ray status` on the head shows how" if grows else "one to join"
            note(f"No node has {need} now. Waiting for {awaited}.", at_once=True)


def live_nodes() -> list[dict[str, Any]]:
    require_local_ray_alive()
    return [node for node in ray.nodes() if node["Alive"]]


def can_grow(resource: str) -> bool:
    """Whether an autoscaler may start nodes that have this resource."""
    enough = {"GPU": {"gpu"}, "CPU": {"gpu", "cpu"}}[resource]
    return any(node["Labels"].get(GROWS_LABEL) in enough for node in live_nodes())


def place(device: str) -> Placement:
    """A worker for each GPU that there is or can be; where there is none, CPU workers."""
    require_local_ray_alive()
    gpus, workers = ray.cluster_resources().get("GPU", 0), private_workers.get()
    use_gpus = device != "cpu" and (gpus > 0 or can_grow("GPU"))
    if device == "cuda" and not use_gpus:
        step = "" if workers else f" If an autoscaler starts them, label the head {GROWS_LABEL}=gpu."
        raise ClusterError(
            f"{flag('device', 'cuda')} was asked for, but no node has a GPU. Add one, or drop the option.{step}"
        )
    if workers is not None:
        share = math.floor(1000 / math.ceil(workers / gpus)) / 1000 if use_gpus else 0
        return Placement(1, share, max(usable_cores() // workers, 1), private=True)
    if use_gpus:
        return Placement(0, 1, None)
    sizes = [int(node["Resources"]["CPU"]) for node in live_nodes() if node["Resources"].get("CPU", 0) >= 1]
    if not sizes and not can_grow("CPU"):
        raise ClusterError(
            "No node of the cluster offers a CPU. Add one with `ray start --address HEAD` or, if an autoscaler "
            f"starts them, label the head {GROWS_LABEL}=gpu or {GROWS_LABEL}=cpu."
        )
    cores = min([_MOST_CORES, *sizes]) if sizes else 1
    return Placement(cores, 0, cores)


@functools.cache
def source_digest() -> str:
    """Tells two installations apart even where their version numbers agree."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{__version__}+{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:8]}"


def require_same_actstore(expected: str) -> None:
    if source_digest() != expected:
        raise ClusterError(
            f"A worker has actstore {source_digest()}, and the driver has {expected}. Install the same on both."
        )


def check_nodes(placement: Placement, check: Callable[[], object]) -> None:
    """Run `check` on every node that can hold a worker, after seeing that it has the driver's actstore."""
    if placement.private:
        return
    remote = ray.remote(num_cpus=0, max_retries=0)(_checked)
    running = {
        node["NodeManagerAddress"] + " " + node["NodeID"][:8]: remote.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(source_digest(), check)
        for node in live_nodes()
        if placement.fits(node["Resources"])
    }
    for name, answer in running.items():
        try:
            ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            last = str(error).strip().rpartition("\n")[2].rstrip(".")
            ours = isinstance(error.cause, ActstoreError)
            reason = message_of(error.cause) if ours else f"{last:.300}. Install the driver's actstore on it."
            raise ClusterError(f"Node {name} cannot take part. {reason}") from None
        except ray.exceptions.RayError:
            continue  # a node that has just died will get no work


def _checked(digest: str, check: Callable[[], object]) -> None:
    require_same_actstore(digest)
    check()

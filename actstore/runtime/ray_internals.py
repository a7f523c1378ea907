"""Every use of a name that Ray does not make public.

A release of Ray may rename any of them, and some keep a private Ray off the network. So an unknown release, or a
missing name, is an error. Ray is imported late here, because it reads some settings only when it is imported.
"""

import functools
import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from actstore.background import thread_limit
from actstore.errors import ClusterError
from actstore.notes import note
from actstore.printing import harmless
from actstore.runtime.environment import environment

KNOWN_RELEASES = ("2.61",)  # to add one, run the tests marked `ray` on it, and raise the bound in pyproject.toml
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, it works on Linux

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def require_known_ray() -> None:
    import ray

    if ".".join(ray.__version__.split(".")[:2]) not in KNOWN_RELEASES:
        raise _unknown_ray("has not been tested with it")


def _unknown_ray(reason: str) -> ClusterError:
    import ray

    return ClusterError(
        f"Ray {ray.__version__} is installed, and actstore {reason}. "
        f'Run `pip install "ray[default]=={KNOWN_RELEASES[-1]}.*"`, or upgrade actstore.'
    )


def _get(name: str) -> Any:
    """What MODULE:NAME stands for."""
    require_known_ray()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _unknown_ray(f"does not find {name.replace(':', '.')} in it") from None


def _replace(name: str, value: object) -> Any:
    """Returns the old value. Unlike `setattr`, it notices a name that is gone."""
    old = _get(name)
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    setattr(_get(f"{module}:{owner}"), attribute, value)
    return old


def start_head(cpus: int, folder: str) -> str:
    """Start a Ray of one node on loopback, which keeps its files in `folder`. Returns its address."""
    import ray

    # Nothing needs these services, they take half of the start-up time, and `ray.init` has no switch for them.
    for service in ("start_api_server", "start_monitor", "start_log_monitor"):
        _replace(f"ray._private.node:Node.{service}", lambda *_, **__: None)
    # The raylet gives its dashboard agent a fixed 15 s to start: too little for the full one on a busy machine.
    _replace("ray._private.utils:get_dashboard_dependency_error", lambda: ImportError("A minimal agent will do."))
    ray.init(
        address="local",
        num_cpus=cpus,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
        _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
    )
    return str(ray.get_runtime_context().gcs_address)


def private_driver_options() -> dict[str, Any]:
    """For `ray.init`. Under `uv run`, Ray would copy the working folder and install everything for each worker."""
    return {"_skip_env_hook": True}


@contextmanager
def loopback_addresses() -> Iterator[None]:
    """Keep Ray from swapping 127.0.0.1 for the outside address. It reads LOOPBACK_ONLY only when it is imported."""
    (variable,) = LOOPBACK_ONLY
    usual = os.environ.get(variable, "1" if sys.platform == "linux" else "0").lower() in ("1", "true")
    with environment(LOOPBACK_ONLY):
        _replace("ray._private.ray_constants:ENABLE_RAY_CLUSTER", False)
        try:
            yield
        finally:
            _replace("ray._private.ray_constants:ENABLE_RAY_CLUSTER", usual)


@contextmanager
def quiet_driver() -> Iterator[None]:
    """Around a connection. Ray would print a C++ stack on SIGTERM, and pages of a lost node's log on stdout."""

    said: set[str] = set()

    def first_line(data: dict[str, Any], ignore_prefix: bool) -> None:
        message = "\n".join(data["lines"]).strip().partition("\n")[0]
        message = message.partition(" Last 20 lines")[0].partition(" This can happen")[0]
        if message not in said:
            said.add(message)
            note(harmless(f"Ray reports: {message:.400}"), at_once=True)

    replacements = {
        "ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
        "ray._private.worker:print_to_stdstream": first_line,
    }
    with ExitStack() as stack:
        for name, value in replacements.items():
            stack.callback(_replace, name, _replace(name, value))
        with environment({"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}):
            yield


def lost_links_noticed() -> AbstractContextManager[None]:
    """Around a connection, before `reread_token`.

    A node whose link is cut closes no connection. Ray runs its task again only when a ping fails, which by default
    takes seven minutes. Ray's servers refuse pings that come more often than once a minute.
    """
    settings = {"RAY_grpc_client_keepalive_time_ms": "60000", "RAY_grpc_client_keepalive_timeout_ms": "30000"}
    return environment({name: os.environ.get(name, value) for name, value in settings.items()})


def local_services() -> dict[str, psutil.Process]:
    """By name: the raylet that this process has joined and, on the head, the control store beside it."""
    import ray

    node = f"--node_id={ray.get_runtime_context().get_node_id()}"
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "raylet" and node in process.cmdline():
                parent = process.parent()
                siblings = parent.children() if parent is not None and parent.pid != 1 else []
                return {"raylet": process} | {p.name(): p for p in siblings if p.name() == "gcs_server"}
    return {}


@functools.cache
def thread_limit_of_node() -> int | None:
    """In a worker or a submitted job: the limit under which the user started this node.

    Ray sets OMP_NUM_THREADS in its workers if the user has not, so their own environment does not tell.
    """
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            if process.name() == "raylet":
                return thread_limit(process.environ())
    return None


class FailedLaunch(NamedTuple):
    node_type: str
    instance_type: str
    time: int
    reason: str


class LaunchStates(NamedTuple):
    failed: list[FailedLaunch]
    starting: int  # nodes that the cloud has given, and that are being set up


def launches() -> LaunchStates:
    """As the autoscaler last reported them. Without an autoscaler there are none."""
    import ray

    if is_ray_client():  # it cannot reach the head's control store
        return LaunchStates([], 0)
    try:
        status = _get("ray.autoscaler.v2.sdk:get_cluster_status")(str(ray.get_runtime_context().gcs_address))
    except ray.exceptions.RpcError:  # a busy head is asked again later
        return LaunchStates([], 0)
    failed = [
        FailedLaunch(one.ray_node_type_name, one.instance_type_name, one.failed_ts_s, one.details)
        for one in status.failed_launches
    ]
    return LaunchStates(failed, len(status.pending_nodes))


def autoscaler_log() -> Path:
    """Only the head has it."""
    folder = _get("ray._private.worker:_global_node").get_logs_dir_path()
    return Path(folder, _get("ray._private.ray_constants:MONITOR_LOG_FILE_NAME"))


def is_ray_client() -> bool:
    return bool(_get("ray.util.client:ray.is_connected")())


def reread_token() -> None:
    """Ray reads its token from the environment only once in a process. Have it read the token again."""
    _get("ray._raylet:Config.initialize")("")
    _get("ray._raylet:AuthenticationTokenLoader.reset_cache")(_get("ray._raylet:AuthenticationTokenLoader.instance")())


def dashboard_address() -> str | None:
    """HOST:PORT of the dashboard of the Ray that this process has joined, if it has one."""
    return str(_get("ray._private.worker:get_dashboard_url")() or "") or None


def jobs_client_with_timeouts(url: str) -> Any:
    """A `JobSubmissionClient`. Ray's own would wait for ever on a tunnel that leads nowhere."""
    request = _get("ray.job_submission:JobSubmissionClient._do_request")

    def timed(client: object, method: str, endpoint: str, **options: Any) -> Any:
        return request(client, method, endpoint, timeout=10 if endpoint == "/api/version" else 300, **options)

    return type("Client", (_get("ray.job_submission:JobSubmissionClient"),), {"_do_request": timed})(url)


def keep_working_folder_from_workers() -> None:
    """In a submitted job, before it joins Ray, which would otherwise unpack the job's folder on every node."""
    try:
        config = json.loads(os.environ[_JOB_CONFIG])
        del config["runtime_env"]["working_dir"]
    except KeyError:
        raise _unknown_ray(f"does not find the job's folder in {_JOB_CONFIG}") from None
    os.environ[_JOB_CONFIG] = json.dumps(config)

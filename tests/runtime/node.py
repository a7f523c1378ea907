"""One more node for a cluster. `ray start --address` refuses to run with the settings that keep Ray on loopback."""

import json
import os
import signal
import sys
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    small = {"object_store_memory": 100_000_000, "include_log_monitor": False}
    # Nodes that start together would pick the same names.
    sockets = {f"{name}_socket_name": str(Path.home() / f"{name}-{os.getpid()}") for name in ("raylet", "plasma_store")}
    given = {"node_ip_address": "127.0.0.1", **json.loads(sys.argv[1])}
    node = Node(RayParams(**ports, **small, **sockets, **given), head=False)
    print("This node will now block.")
    signal.pause()

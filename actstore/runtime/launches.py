"""What an autoscaler says of the nodes that it tried to start."""

import re
from pathlib import Path

from actstore.errors import ClusterError
from actstore.runtime import ray_internals

_LOG_BYTES = 1 << 20


class Launches:
    """Notices a launch that fails from now on. Earlier ones may have been mended, as by a larger quota."""

    def __init__(self) -> None:
        self._earlier = set(ray_internals.launches().failed)

    def require_hope(self) -> None:
        """Call it while no node fits. It raises if a launch has failed, and no other node is on its way."""
        launches = ray_internals.launches()
        new = [launch for launch in launches.failed if launch not in self._earlier]
        if new and not launches.starting:
            latest = max(new, key=lambda launch: launch.time)
            reason = _logged_cause(ray_internals.autoscaler_log(), latest.node_type) or latest.reason
            raise ClusterError(
                f"The autoscaler could not start a {latest.instance_type or latest.node_type} node: "
                f"{reason.strip(' :.'):.500}. Check the account's quotas and the head's permissions, as "
                "docs/cluster.md lists them, and run this again to resume. The head costs money until `ray down`."
            )


def _logged_cause(log: Path, node_type: str) -> str | None:
    """The status leaves out what the cloud answered. That is only in the autoscaler's log, on the head."""
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _LOG_BYTES, 0))
            text = file.read().decode(errors="replace")
    except OSError:
        return None
    causes: list[str] = re.findall(rf"Failed to launch \d+ nodes of type {re.escape(node_type)}: (.+)", text)
    return causes[-1] if causes else None

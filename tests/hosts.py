"""Separate hosts on one machine, made of Linux namespaces.

Each host has its own address, name, processes, /tmp and home. A switch joins them, and nothing leads out of it: the
hosts have no route to this machine's network, and nothing here changes that network.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.clusters import ROOT

_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
_SUBNET = "192.0.2"  # reserved for examples by RFC 5737


def require_namespaces():
    if missing := [name for name in ("unshare", "nsenter", "ip") if shutil.which(name) is None]:
        pytest.skip(f"needs Linux with util-linux and iproute2: {', '.join(missing)} not found")
    needs = "ip link add name one type veth peer name two && ip link add name three type bridge"
    tried = subprocess.run([*_UNSHARE, "sh", "-c", needs], capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"needs the right to make network namespaces, as root has: {tried.stderr.strip()}")


class Host:
    """All its processes end when it is closed, or when this process ends."""

    def __init__(self, name, address, folder, shared):
        self.name, self.address, self.tmp = name, address, folder / name
        self.environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "HOME": "/tmp/home",
        }
        (self.tmp / "home").mkdir(parents=True)
        steps = [["hostname", name], ["ip", "link", "set", "lo", "up"], ["mount", "-t", "tmpfs", "none", "/dev/shm"]]
        # Its own /tmp would hide these, if they lie in this machine's.
        for path, mode in {ROOT: "ro", Path(sys.prefix): "ro", shared: "rw"}.items():
            if path.is_relative_to("/tmp"):
                (inside := self.tmp / path.relative_to("/tmp")).mkdir(parents=True, exist_ok=True)
                steps.append(["mount", "--bind", "-o", mode, str(path), str(inside)])
        steps += [["mount", "--rbind", str(self.tmp), "/tmp"], ["echo", "ready"], ["read", "line"]]
        script = " && ".join(map(shlex.join, steps))
        self._keeper = subprocess.Popen([*_UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._keeper.stdout.readline() == b"ready\n"
        self.pid = psutil.Process(self._keeper.pid).children()[0].pid
        self._started = []

    def _inside(self, command):
        spaces = ["--net", "--mount", "--uts", "--ipc", "--pid"]
        return ["nsenter", f"--target={self.pid}", *spaces, "env", "--chdir=/tmp/home", *map(str, command)]

    def run(self, *command):
        """Returns what it prints."""
        ended = subprocess.run(self._inside(command), env=self.environment, capture_output=True, text=True, timeout=600)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def start(self, *command):
        """Returns the process, and the file that holds what it prints."""
        with (log := self.tmp / f"{len(self._started)}.log").open("wb") as output:
            self._started.append(
                subprocess.Popen(self._inside(command), env=self.environment, stdout=output, stderr=output)
            )
        return self._started[-1], log

    def close(self):
        self._keeper.communicate()
        for process in self._started:
            process.wait()


class Network:
    def __init__(self, stack, folder):
        self._stack, self._folder, self.hosts = stack, folder, {}
        self.shared = folder / "shared"  # the one folder that every host sees, at this path
        self.shared.mkdir()
        self._switch = self._host("switch", None)
        self._switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")

    def add(self, name):
        host = self.hosts[name] = self._host(name, f"{_SUBNET}.{len(self.hosts) + 1}")
        cable = f"ip link add name {name} up master switch type veth peer name eth0 netns {host.pid}"
        subprocess.run(["nsenter", f"--target={self._switch.pid}", "--net", *cable.split()], check=True)
        host.run("sh", "-c", f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
        return host

    def cut(self, host):
        """Pull its cable. Its packets are lost from now on, and nobody is told."""
        self._switch.run("ip", "link", "set", "dev", host.name, "nomaster")

    def _host(self, name, address):
        return self._stack.enter_context(contextlib.closing(Host(name, address, self._folder, self.shared)))


@contextlib.contextmanager
def network(folder):
    require_namespaces()
    with contextlib.ExitStack() as stack:
        yield Network(stack, folder)

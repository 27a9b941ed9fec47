"""The node's init process. Killing it ends every pod, mount and network interface of the cluster."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from . import cgroups, config
from .host import INIT_PID, LOGS, call, retry

PRIVATE_DIRECTORIES = ["/run", "/var/log", "/var/lib/kubelet", "/var/lib/cni"]

# The kubelet writes these kernel settings unless they already read so, and they are not namespaced.
KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def enter_namespaces():
    cgroups.join_new()
    namespaces = ["--cgroup", "--ipc", "--mount", "--net", "--pid", "--uts"]
    os.execvp("unshare", ["unshare", *namespaces, "--fork", sys.executable, "-m", __spec__.name])


def boot():
    # /proc is still the host's, so it gives the PID by which the host knows this process.
    host_pid = os.readlink("/proc/self")
    socket.sethostname(config.NODE_NAME)
    mount_filesystems()
    connect_network()
    # Only now may others enter: before, /run held the sockets of the host's own containerd.
    INIT_PID.write_text(host_pid)
    for program in ("etcd", "containerd", "kube-apiserver"):
        start(program)
    # The controller manager gives up on an API server that is slow to start.
    retry(lambda: call("kubectl", "get", "--raw=/readyz"), "the API server")
    retry(lambda: call("ctr", "version"), "containerd")
    for program in ("kube-controller-manager", "kube-scheduler", "kubelet"):
        start(program)
    while True:
        os.wait()


def mount_filesystems():
    call("mount", "-t", "proc", "proc", "/proc")
    for directory in PRIVATE_DIRECTORIES:
        os.makedirs(directory, exist_ok=True)
        call("mount", "-t", "tmpfs", "tmpfs", directory)
    cgroups.mount_as_root()
    for name, value in KUBELET_SYSCTLS.items():
        stand_in = Path("/run", name.replace("/", "."))
        stand_in.write_text(f"{value}\n")
        call("mount", "--bind", stand_in, f"/proc/sys/{name}")
    call("mount", "--make-rshared", "/")


def connect_network():
    # The components want a default route. This one ends at a bridge that has no ports.
    commands = f"""
        link set lo up
        address add {config.API_SERVICE_IP}/32 dev lo
        link add node0 up type bridge
        address add {config.NODE_IP}/24 dev node0
        route add default dev node0
    """
    call("ip", "-batch", "-", input=commands)


def start(program):
    with (LOGS / f"{program}.log").open("w") as log:
        subprocess.Popen([program, *config.FLAGS[program]], stdout=log, stderr=log)


if __name__ == "__main__":
    if os.getpid() == 1:
        boot()
    else:
        enter_namespaces()

"""A real one-node Slurm, in namespaces of its own with only loopback."""

import os
import subprocess
from contextlib import contextmanager

import psutil

from tests.cluster.harness import tools
from tests.cluster.harness.host import SEARCH_PATH, lock
from tests.support.waiting import wait_for

PACKAGES = ["iproute2", "munge", "slurm-client", "slurmctld", "slurmd"]
# A requeued job waits for its credential to expire, which takes two minutes by default.
CONFIG = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 CPUs=8
PartitionName=main Nodes=node Default=YES
"""
# Slurm resolves names with AI_ADDRCONFIG, for which 127.0.0.1 does not count as an address.
DAEMONS = """
hostname node; ip link set lo up; ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile=munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
  --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" --log-file="$PWD/munge.log"
slurmctld -D & slurmd -D &
touch started; wait
"""


@contextmanager
def one_node_slurm(home, **variables):
    """A function that runs a command on the node, and returns its output."""
    tools.require_privileges()
    with lock("install"):
        tools.install_from_debian(PACKAGES)
    (home / "slurm.conf").write_text(CONFIG.format(home=home))
    env = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": os.pathsep.join(("/usr/sbin", SEARCH_PATH))}
    unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with open(home / "log", "wb") as log:
        node = subprocess.Popen([*unshare, "bash", "-ec", DAEMONS], cwd=home, env=env, stdout=log, stderr=log)

    def run(*command, cwd=home):
        (init,) = psutil.Process(node.pid).children()
        enter = ["nsenter", f"--target={init.pid}", "--net", "--uts", "--pid", "--mount", f"--wdns={cwd}"]
        return subprocess.check_output([*enter, *command], env=env | variables, text=True, timeout=120)

    try:
        wait_for(lambda: (home / "started").exists() or node.poll() is not None, "the daemons")
        assert node.poll() is None, (home / "log").read_text()
        wait_for(lambda: run("sinfo", "--noheader", "--format=%T") == "idle\n", "an idle node")
        yield run
    finally:
        node.kill()
        node.wait()

"""Install the programs that the cluster is made of."""

import os
import shutil
import sys
from pathlib import Path

from .host import SEARCH_PATH, TOOLS, ClusterError, UnavailableError, call, lock

DEBIAN_PACKAGES = [
    "buildah",
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "debian-archive-keyring",
    "iproute2",
    "iptables",
    "mmdebstrap",
    "openssl",
]
CONDA_PACKAGES = [
    "kubernetes-server=1.34",
    "kubernetes-node=1.34",
    "kubernetes-client=1.34",
    "kubernetes-helm=4.2",
    "etcd=3.4",
    "runc=1.4",
]
CONDA_PROGRAMS = ["kube-apiserver", "kubelet", "kubectl", "helm", "etcd", "runc"]

# With this script in place, Debian installs a package without starting its service.
SERVICE_POLICY = Path("/usr/sbin/policy-rc.d")


def require_privileges():
    if sys.platform != "linux" or os.geteuid() != 0:
        raise UnavailableError("the test cluster needs root on Linux")
    try:
        call("unshare", "--net", "--pid", "--mount", "--cgroup", "--fork", "true")
    except ClusterError as error:
        raise UnavailableError(f"the test cluster needs to make namespaces: {error}") from error


def install(extra_packages=()):
    """Install whatever is missing. With nothing missing, this touches no network."""
    require_privileges()
    with lock("install"):
        try:
            # First, so that a machine without micromamba is left as it was.
            _install_from_conda()
            install_from_debian([*DEBIAN_PACKAGES, *extra_packages])
        except ClusterError as error:
            raise UnavailableError(f"the test cluster's programs can't be installed: {error}") from error


def _install_from_conda():
    if all((TOOLS / "bin" / program).exists() for program in CONDA_PROGRAMS):
        return
    _require("micromamba")
    call("micromamba", "create", "--yes", "--quiet", "--prefix", TOOLS, "-c", "conda-forge", *CONDA_PACKAGES)


def install_from_debian(packages):
    _require("apt-get")
    listing = call("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n").splitlines()
    missing = [package for package in packages if f"{package} installed" not in listing]
    # Docker's own build of containerd serves as well, and installing Debian's would remove it.
    if "containerd" in missing and shutil.which("containerd", path=SEARCH_PATH):
        missing.remove("containerd")
    if not missing:
        return

    policy_is_ours = not SERVICE_POLICY.exists()
    if policy_is_ours:
        SERVICE_POLICY.write_text("#!/bin/sh\nexit 101\n")
        SERVICE_POLICY.chmod(0o755)
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q", "-o", "Acquire::Retries=3"]
    try:
        call(*apt, "update")
        call(*apt, "install", "--yes", "--no-install-recommends", *missing)
    finally:
        if policy_is_ours:
            SERVICE_POLICY.unlink()


def _require(program):
    if not shutil.which(program, path=SEARCH_PATH):
        raise ClusterError(f"{program} is not on PATH")

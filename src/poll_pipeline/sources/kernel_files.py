"""Opens a cgroup or sysfs file through a workload's root, where the workload decides what lies there."""

import ctypes
import errno
import os

# CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC and SYSFS_MAGIC.
_FILESYSTEMS = frozenset({0x27E0EB, 0x63677270, 0x62656572})
_libc = ctypes.CDLL(None)


def open_kernel_file(path: str) -> int:
    """After a chroot the path can lead to a FIFO, or by a link to one of the node's devices.

    O_PATH opens nothing, so what it found can be checked first, and then that very file opened.
    """
    handle = os.open(path, os.O_PATH)
    try:
        statfs = (ctypes.c_long * 32)()
        if _libc.fstatfs(handle, statfs) or statfs[0] not in _FILESYSTEMS:
            raise OSError(errno.EINVAL, "it is not the kernel's")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
    finally:
        os.close(handle)

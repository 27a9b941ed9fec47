"""A real FUSE filesystem that misbehaves. Every name in it is the same large file. Needs root.

It is mounted on DIR/mountpoint in a mount namespace of the server's own, so the kernel unmounts it
and frees every waiter when the server ends, however it ends. Other processes reach it through the
link DIR/mount, or enter the namespace with `nsenter --mount --target PID`.

The structures are those of <linux/fuse.h>, protocol 7.31.
"""

import ctypes
import errno
import os
import stat
import struct
import time

from harness import main

LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42
NEED_NO_REPLY = {FORGET, INTERRUPT, BATCH_FORGET}
ROOT, FILE = 1, 2
ASYNC_READ = DIRECT_IO = 1
CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000
REQUEST_HEADER = struct.Struct("<IIQQ16x")
REPLY_HEADER = struct.Struct("<IiQ")


def call_libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def mount(directory):
    mountpoint = directory.resolve() / "mountpoint"
    mountpoint.mkdir()
    call_libc("unshare", CLONE_NEWNS)
    call_libc("mount", None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None)
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    call_libc("mount", b"misbehaving", bytes(mountpoint), b"fuse", ctypes.c_ulong(0), options)
    (directory / "mount").symlink_to(f"/proc/{os.getpid()}/root{mountpoint}")
    return device


def attributes(node):
    mode = stat.S_IFDIR | 0o555 if node == ROOT else stat.S_IFREG | 0o444
    return struct.pack("<QQ44xII20x", node, 2**40, mode, 1)


def answer(opcode, node, body, open_flags):
    """The reply's payload, or None for an operation that this filesystem lacks."""
    if opcode == INIT:
        return struct.pack("<IIII4xI40x", 7, 31, 65536, ASYNC_READ, 65536)
    if opcode == LOOKUP:
        return struct.pack("<Q32x", FILE) + attributes(FILE)
    if opcode == GETATTR:
        return bytes(16) + attributes(node)
    if opcode == OPEN:
        return struct.pack("<8xI4x", open_flags)
    if opcode == READ:
        time.sleep(0.2)
        return bytes(*struct.unpack_from("<16xI", body))
    return None


def serve(job, never_answer=(), open_flags=DIRECT_IO):
    device = mount(job.dir)
    job.mark("ready")
    while True:
        request = os.read(device, 2**17)
        _, opcode, unique, node = REQUEST_HEADER.unpack_from(request)
        if opcode in NEED_NO_REPLY or opcode in never_answer:
            continue
        payload = answer(opcode, node, request[REQUEST_HEADER.size :], open_flags)
        error, payload = (-errno.ENOSYS, b"") if payload is None else (0, payload)
        os.write(device, REPLY_HEADER.pack(REPLY_HEADER.size + len(payload), error, unique) + payload)


def slow_reads(job):
    serve(job)


def slow_cached_reads(job):
    serve(job, open_flags=0)


def hung_reads(job):
    """A reader waits in state S."""
    serve(job, never_answer={READ})


def hung_cached_reads(job):
    """A reader waits for the page cache, in state D."""
    serve(job, never_answer={READ}, open_flags=0)


def hung_lookups(job):
    """Any stat or open hangs. Its caller outlives SIGKILL until this server ends."""
    serve(job, never_answer={LOOKUP, GETATTR})


if __name__ == "__main__":
    main(slow_reads, slow_cached_reads, hung_reads, hung_cached_reads, hung_lookups)

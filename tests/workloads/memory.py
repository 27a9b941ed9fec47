"""Holds a share of a memory limit, and either leaks from there or jitters around it."""

import argparse
import itertools
import mmap
import random
import time
from pathlib import Path

from harness import log


def charged():
    """The bytes of this cgroup that the kernel cannot drop, in either version."""
    stat = next(path for path in Path("/sys/fs/cgroup").glob("**/memory.stat"))
    fields = dict(line.split() for line in stat.read_text().splitlines())
    return int(fields["active_anon"]) + int(fields["inactive_anon"])


def allocate(size):
    block = mmap.mmap(-1, max(int(size), 1), flags=mmap.MAP_PRIVATE)
    for offset in range(0, len(block), mmap.PAGESIZE):
        block[offset] = 1
    return block


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, required=True, help="in bytes")
    parser.add_argument("--share", type=float, required=True)
    parser.add_argument("--leak", type=float, default=0, help="the share to add for each byte in --pace")
    parser.add_argument("--pace", type=Path, help="a file that grows by a byte for each step to take")
    parser.add_argument("--reread", type=Path, help="a file to grow and read twice, to fill the page cache")
    options = parser.parse_args()
    held = [allocate((options.share - 0.02) * options.limit - charged())]
    for step in itertools.count():
        if options.leak:
            if options.pace.stat().st_size >= len(held):
                held.append(allocate(options.leak * options.limit))
        else:
            held[1:] = []
            held.append(allocate(random.uniform(0, 0.04) * options.limit))
        if options.reread and step < 100:
            with options.reread.open("ab+", buffering=0) as file:
                size = file.write(bytes(options.limit // 300))
                for _ in range(2):
                    file.seek(-size, 2)
                    file.read()
        log(f"step {step}")
        time.sleep(0.2)


if __name__ == "__main__":
    main()

"""A rank under torchrun, whose dataset fails in the way that is planned for each of its runs.

Usage: failing_ranks.py DIRECTORY TIMEOUT FAULT...  A fault is like `raises@20`, which rank 1 does after step 20.
A run with no fault left trains on.
"""

import itertools
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch

STEP_SECONDS = 0.5


def decode(index):
    raise ValueError(f"sample {index} is broken")


def read_shard(_):
    time.sleep(3600)


def refill_cache(_):
    lock = threading.Lock()
    with lock, lock:
        pass


FAULTS = {"raises": decode, "hangs": read_shard, "deadlocks": refill_cache}


class Samples(torch.utils.data.IterableDataset):
    def __init__(self, fault):
        self.fault, _, self.step = fault.partition("@")

    def __iter__(self):
        for index in itertools.count(1):
            time.sleep(STEP_SECONDS)
            if self.fault and index > int(self.step):
                FAULTS[self.fault](index)
            yield torch.ones(4)


def train(directory, timeout, *faults):
    rank, runs = int(os.environ["RANK"]), Path(directory, f"runs-{os.environ['RANK']}")
    run = len(runs.read_text().split()) if runs.exists() else 0
    with runs.open("a") as file:
        print(os.uname().nodename, file=file)
    torch.distributed.init_process_group("gloo")
    # Only training has the short timeout. On a busy machine the ranks start far apart.
    group = torch.distributed.new_group(timeout=timedelta(seconds=float(timeout)))
    fault = faults[run] if rank == 1 and run < len(faults) else ""
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(fault)), 1):
        torch.distributed.all_reduce(batch, group=group)
        if rank == 0:
            print(f"step {step} loss {1 / step:.4f}", flush=True)


if __name__ == "__main__":
    train(*sys.argv[1:])

"""Jobs that take twelve steps and then die. The first argument names the way."""

import atexit
import ctypes
import faulthandler
import logging
import os
import socket
import sys
import threading
import time
import traceback

SECRET = "sk-live-" + "4f9a8b7c"
RANK = int(os.environ.get("RANK", "0"))
PAUSE = float(os.environ.get("PAUSE", "0"))


def decode():
    raise ValueError(f"bad sample, token {SECRET}")


def lookup():
    return {}[SECRET]


def read_null():
    ctypes.string_at(0)


def train(first=1, last=12, each=None, rank=RANK):
    for step in range(first, last + 1):
        time.sleep(PAUSE)
        if each:
            each()
        if rank == 0:
            print(f"step {step} loss {1 / step:.3f}", flush=True)


def gloo(fault, rank=RANK, culprit=1, **group):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", **group)
    train(each=lambda: dist.all_reduce(torch.ones(1)), rank=rank)
    dist.barrier()
    if rank == culprit:
        fault()
    dist.all_reduce(torch.ones(1))


def alone(fault):
    """Ranks that do without torch, which takes seconds to import."""
    train()
    time.sleep(0.3 + PAUSE)
    if int(os.environ.get("WORLD_SIZE", "1")) - 1 == RANK:
        fault()
    time.sleep(60)


def raises():
    gloo(decode)


def segfault():
    gloo(read_null)


def exits():
    gloo(lambda: os._exit(3))


def times_out():
    from datetime import timedelta

    gloo(lambda: time.sleep(60), timeout=timedelta(seconds=8))


def raises_alone():
    alone(decode)


def recorded():
    from torch.distributed.elastic.multiprocessing.errors import record

    record(raises_alone)()


def segfault_alone():
    alone(read_null)


def fault_handler():
    faulthandler.enable()
    threading.Thread(target=train, args=(1, 1, lambda: time.sleep(60)), daemon=True).start()
    alone(read_null)


def eats_memory():
    def eat():
        held = []
        while True:
            held.append(b"x" * (24 << 20))
            time.sleep(0.2)

    alone(eat)


def save_checkpoint():
    with open(os.environ.get("CHECKPOINT", "/dev/full"), "wb") as file:
        file.write(bytes(8 << 20))


def fills_disk():
    alone(save_checkpoint)


def caught_then_exits():
    train(1, 3)
    try:
        decode()
    except ValueError:
        traceback.print_exc()
    train(4, 12)
    sys.exit(1)


def caught_then_raises():
    train(1, 3)
    try:
        save_checkpoint()
    except OSError:
        logging.exception("could not save")
    train(4, 12)
    lookup()


def chained():
    train()
    try:
        lookup()
    except KeyError as error:
        raise RuntimeError("the batch could not be made") from error


def full_disk_while_handling():
    train()
    try:
        lookup()
    except KeyError:
        save_checkpoint()


def floods():
    def flood():
        for _ in range(1000):
            sys.stdout.write("flushing\n" * 1000)

    atexit.register(flood)
    alone(decode)


def eight_ranks():
    """Forked, so that torch is imported once."""
    import torch.distributed  # noqa: F401

    for rank in range(8):
        if not os.fork():
            _join(rank)
            return
    for _ in range(8):
        os.wait()
    sys.exit(1)


def _join(rank, size=8, culprit=5):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    gloo(lookup, rank, culprit)


def spawned():
    import torch.multiprocessing as mp

    mp.start_processes(_join, (2, 1), nprocs=2, start_method="fork")


class Samples:
    def __init__(self, fault=decode):
        self.fault = fault

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.11)
        return self.fault() if index == 12 else float(index)


def loader(fault=decode):
    from torch.utils.data import DataLoader
    from tqdm import tqdm

    for _ in tqdm(DataLoader(Samples(fault), num_workers=1), desc="train"):
        pass


def loader_killed():
    loader(lambda: os.kill(os.getpid(), 9))


def task_group():
    import asyncio

    async def fetch():
        lookup()

    async def run():
        async with asyncio.TaskGroup() as group:
            group.create_task(fetch())

    train()
    asyncio.run(run())


def rich_traceback():
    from rich.traceback import install

    install(show_locals=True)
    alone(decode)


def cpp_throws():
    train()
    ctypes.CDLL("libstdc++.so.6")._ZSt17__throw_bad_allocv()


def download_fails():
    from urllib.request import ProxyHandler, build_opener

    train()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{closed.getsockname()[1]}/?token={SECRET}")


def lightning():
    import torch
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            time.sleep(0.11)
            if index == 12 and self.global_rank == 1:
                decode()
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = Trainer(devices=2, strategy="ddp", logger=False, enable_checkpointing=False, max_epochs=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(100, 1)))


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")]()

"""A training loop under real tqdm bars. Its first argument says what goes wrong at step 5."""

import os
import signal
import sys
import threading
import time

from tqdm import tqdm

lock = threading.Lock()


def save_checkpoint():
    with lock:
        pass


def deadlock():
    with lock:
        save_checkpoint()


def deadlock_beside_a_daemon():
    if (pid := os.fork()) == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pause()
    with open("pids", "w") as pids:
        print(os.getpid(), pid, file=pids)
    # A job that saves its state on SIGTERM exits with 0.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    deadlock()


def deadlock_under_an_odd_name():
    name = "save\x1b[2J\nfake"
    save_checkpoint.__code__ = save_checkpoint.__code__.replace(co_name=name, co_qualname=name)
    for _ in tqdm(range(9), desc="inner " + "x" * 150):
        deadlock()


def crash():
    raise ValueError("the token is s3cret")


def pause():
    while not os.path.exists("go"):
        time.sleep(0.5)


def train():
    for step in tqdm(range(10), mininterval=0):
        time.sleep(0.1)
        if step == 5:
            globals()[sys.argv[1]]()


if __name__ == "__main__":
    train()

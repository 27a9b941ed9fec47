"""Captures the logs of real runs of tests/workloads/crashes.py: `python -m tests.failures.capture [NAME...]`."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.failures.deaths import CAPTURED

JOB = Path(__file__).parents[1] / "workloads" / "crashes.py"
PORT = "29613"
TORCHRUN = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {PORT}"
ALONE = (
    "fault-handler fills-disk caught-then-exits caught-then-raises chained full-disk-while-handling eight-ranks"
    " spawned loader loader-killed task-group rich-traceback cpp-throws download-fails lightning"
)
RUNS = {name: f"{{}} {name}" for name in ALONE.split()} | {
    "torchrun": f"{TORCHRUN} {{}} raises",
    "torchrun-tee-segfault": f"{TORCHRUN} --tee 3 {{}} segfault",
    "torchrun-exits": f"{TORCHRUN} {{}} exits",
    "torchrun-times-out": f"{TORCHRUN} {{}} times-out",
    "torchrun-no-prefix": f"{TORCHRUN} {{}} raises-alone",
    "torchrun-redirected": f"{TORCHRUN} --redirects 2 {{}} recorded",
    "accelerate": "-m accelerate.commands.launch --cpu {} raises-alone",
}


def capture(name):
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": PORT, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, JOB.name)
        script.write_text(JOB.read_text())
        command = [sys.executable, *RUNS[name].format(script).split()]
        done = subprocess.run(
            command, env=env, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    # Lightning advertises other products.
    text = re.sub(r".* Tip: .*\n", "", done.stdout.decode())
    for own, plain in (
        (directory, "/app"),
        (sys.prefix, "/opt/venv"),
        (sys.base_prefix + "/lib", "/usr/lib"),
    ):
        text = text.replace(own, plain)
    (CAPTURED / f"{name}.txt").write_bytes(text.encode())
    print(name, "exited with", done.returncode)


if __name__ == "__main__":
    for one in sys.argv[1:] or RUNS:
        capture(one)

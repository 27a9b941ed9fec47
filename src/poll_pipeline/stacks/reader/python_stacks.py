"""Runs py-spy, and keeps only function, file and line of what it prints."""

from __future__ import annotations

import json
import os
import re
import resource
import select
import subprocess
import time

TYPE_CHECKING = False  # To import typing would take a fifth of this program's time.
if TYPE_CHECKING:
    from typing import Any

_LARGEST_OUTPUT = 32 << 20
_MAX_FRAMES, _LONGEST_NAME = 96, 100
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(.*)|.*/bin/([^/.]+)$")
# Under Bazel, `pip --target` or an editable install, only its name shows that a package is a library.
_LIBRARY = re.compile(
    r"(torch|transformers|accelerate|datasets|(pytorch_)?lightning|deepspeed|huggingface_hub|filelock|tqdm|urllib3"
    r"|requests|httpcore\d?|httpx\d?|botocore|s3transfer|wandb|mlflow|tensorboard"
    r"|torchdata|multiprocess|joblib|loky|ray|openai|anthropic|tenacity|backoff)/"
)
_GENERATED = re.compile(r"<(?!ipython|stdin)")
_STANDARD = re.compile(r".*/lib(?:64)?/python3[0-9.t]*/(.*)|<frozen (.*)>")


class NoStacksError(Exception):
    pass


class NoInterpreterError(NoStacksError):
    pass


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


def _run(command: list[str], seconds: float) -> bytes:
    deadline, output = time.monotonic() + seconds, bytearray()
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        preexec_fn=_limit_memory,
        env={"PATH": os.environ.get("PATH", "")},
    ) as process:
        assert process.stdout
        try:
            while select.select([process.stdout], [], [], max(0.0, deadline - time.monotonic()))[0]:
                chunk = os.read(process.stdout.fileno(), 1 << 16)
                if not chunk:
                    return bytes(output)
                output += chunk
                if len(output) > _LARGEST_OUTPUT:
                    raise NoStacksError("py-spy printed too much")
            raise NoStacksError("py-spy gave no answer in time")
        finally:
            process.kill()


def _text(name: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in name[-_LONGEST_NAME:])


def _frame(frame: dict[str, Any]) -> list[Any]:
    path = frame["filename"]
    package, standard = _PACKAGE.match(path), _STANDARD.match(path)
    if package:
        file, origin = package[package.lastindex or 0], "package"
    elif _LIBRARY.match(frame.get("short_filename") or ""):
        # py-spy gives the path from the outermost package on.
        file, origin = frame["short_filename"], "package"
    elif standard:
        file, origin = standard[1] or standard[2].replace(".", "/") + ".py", "standard"
    else:
        file, origin = path.rpartition("/")[2], "user"
    return [_text(frame["name"]), _text(file), int(frame["line"]), origin]


def _frames(dumped: list[dict[str, Any]]) -> list[list[Any]]:
    frames = [_frame(frame) for frame in dumped[:_MAX_FRAMES]]
    # Libraries generate methods from text, as a Manager's proxies do. So does `python -c` with a whole script.
    if any(origin == "user" and not _GENERATED.match(file) for _, file, _, origin in frames):
        return [
            [*frame[:3], "package"] if frame[3] == "user" and _GENERATED.match(frame[1]) else frame
            for frame in frames
        ]
    return frames


def read_stacks(py_spy: str, pid: int, seconds: float) -> list[tuple[int, int | None, bool, list[list[Any]]]]:
    """For each thread its pthread handle, the id that Python has recorded, whether it holds the GIL, and its frames."""
    try:
        # Its blocking mode has left processes stopped.
        output = _run([py_spy, "dump", "--nonblocking", "--json", "--pid", str(pid)], seconds)
        if b"Failed to find a python interpreter" in output[:200]:
            raise NoInterpreterError("py-spy found no interpreter in a Python process")
        return [
            (
                int(thread["thread_id"]),
                int(thread.get("os_thread_id") or 0) or None,
                bool(thread.get("owns_gil")),
                _frames(thread["frames"]),
            )
            for thread in json.loads(output)
        ]
    except (OSError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError):
        raise NoStacksError("py-spy could not read a Python process") from None

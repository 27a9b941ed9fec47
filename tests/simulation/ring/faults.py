"""Each fault is a script: it changes the nodes, and yields how many steps the ring then takes."""

from collections.abc import Callable, Iterator, Sequence
from random import Random

from poll_pipeline.verdict import Exit
from tests.simulation.ring.node import Hang, Node

Script = Iterator[int]
Fault = Callable[[Node, Sequence[Node], Random], Script]

_RAISED, _ABORTED = Exit(1), Exit(134, 6)
_KILLED, _SEGFAULT, _OOM_KILLED = Exit(137, 9), Exit(139, 11), Exit(137, 9, oom_killed=True)


def crash(node: Node, others: Sequence[Node], random: Random) -> Script:
    yield from _death(node, others, random, random.choice((_RAISED, _KILLED, _SEGFAULT)))


def straggler(node: Node, others: Sequence[Node], random: Random) -> Script:
    node.speed, node.starved = random.uniform(0.15, 0.5), random.random() < 0.5
    yield 12


def relapse(node: Node, others: Sequence[Node], random: Random) -> Script:
    slow, node.starved = random.uniform(0.15, 0.5), random.random() < 0.5
    for speed, steps in (
        (slow, random.randint(4, 8)),
        (1.0, random.randint(5, 10)),
        (slow, random.randint(4, 8)),
    ):
        node.speed = speed
        yield steps
    node.speed = 1.0
    yield 2


def leak(node: Node, others: Sequence[Node], random: Random) -> Script:
    healthy = node.memory
    while (memory := node.memory + 0.042) < 1:
        node.memory, node.speed = memory, 1 - 4 * max(0.0, memory - 0.85)
        yield 1
    node.memory, node.speed = healthy, 1.0
    yield from _death(node, others, random, _OOM_KILLED)


def cascade(node: Node, others: Sequence[Node], random: Random) -> Script:
    """One rank hangs without a word. The first thing to show is another's crash, when its collective times out."""
    node.hang = random.choice(list(Hang))
    yield random.randint(8, 12)
    random.choice(others).exit = _ABORTED
    yield from _lose_peer(others, random)
    yield 4


def _death(node: Node, others: Sequence[Node], random: Random, ending: Exit) -> Script:
    node.exit = ending
    # If a loader's worker keeps the dead rank's sockets open, the others hang and do not crash.
    if random.random() < 0.5:
        yield from _lose_peer(others, random)
    yield 5
    for fallen in (node, *others):
        if fallen.exit:
            fallen.restart(cold=fallen is node)
    yield 9


def _lose_peer(nodes: Sequence[Node], random: Random) -> Script:
    """They crash within moments, which some probes catch a tick later than others."""
    for chance in (0.7, 1.0):
        for node in nodes:
            if node.exit is None and random.random() < chance:
                node.exit = _RAISED
        yield 1


FAULTS: dict[str, Fault] = {fault.__name__: fault for fault in (crash, straggler, relapse, leak, cascade)}

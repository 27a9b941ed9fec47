"""One round of the controller: pods, Leases and the agents' answers in, and a picture of the fleet out."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poll_pipeline import fleet
from poll_pipeline.controller.agents import Agents, Listing, Question, is_about
from poll_pipeline.controller.dossier import Dossier
from poll_pipeline.controller.gangs import Judged, Rulings, judge
from poll_pipeline.controller.pods import SeenPod
from poll_pipeline.controller.view import GangKey, Member
from poll_pipeline.kube.feed import PodFeed
from poll_pipeline.pod import Pod
from poll_pipeline.published import worst_first
from poll_pipeline.verdict import Verdict


class Entry(NamedTuple):
    pod: SeenPod
    # What is served.
    verdict: Verdict
    # What duties are given, which may be an annotation's bare claim.
    claim: Verdict
    confirmed: bool
    gang: GangKey | None
    # The gang's verdict stands in for this pod's own.
    spoken_for: bool
    # An agent's answer is awaited that may change this.
    pending: bool
    gone: bool


@dataclass(frozen=True, slots=True)
class Picture:
    # By namespace and name.
    entries: Mapping[tuple[str, str], Entry] = field(default_factory=dict)
    gangs: Sequence[fleet.GangVerdict] = ()
    # How many pods each such agent leaves without a verdict, by its Lease's name.
    lost: Mapping[str, int] = field(default_factory=dict)
    unreachable: Mapping[str, int] = field(default_factory=dict)
    synced: bool = False

    def members(self) -> tuple[Member, ...]:
        present = (entry for entry in self.entries.values() if not entry.gone)
        return tuple(Member(entry.pod, entry.claim, entry.confirmed, entry.gang) for entry in present)


class Survey:
    """`step` belongs to one thread. Any thread may read."""

    def __init__(self, feed: PodFeed, agents: Agents, interval: float) -> None:
        self.picture = Picture()
        self._feed = feed
        self._agents = agents
        self._interval = interval
        self._dossiers: dict[str, Dossier] = {}
        self._rulings: Rulings = {}
        # Gangs whose first judgement waits for an agent.
        self._undecided: set[GangKey] = set()
        self._listing = Listing()
        self._first_listed_at = math.inf

    def verdicts(self) -> list[Verdict]:
        return worst_first(entry.verdict for entry in self.picture.entries.values())

    def verdict(self, namespace: str, pod: str) -> Verdict | None:
        entry = self.picture.entries.get((namespace, pod))
        return entry.verdict if entry else None

    def confirm(self, pod: Pod) -> Verdict | None:
        dossier = self._dossiers.get(pod.uid)
        if dossier is None or dossier.agent is None or dossier.record.gone:
            return None
        verdict = self._agents.confirm(dossier.agent, pod)
        # The container may have restarted since the caller's view was made.
        return verdict if verdict and is_about(verdict, dossier.record.pod) else None

    def step(self) -> None:
        listed = self._feed.synced and self._feed.error is None
        listing, replies = self._agents.listing, self._agents.replies.copy()
        for record in self._feed.take_arrivals():
            self._dossiers[record.pod.uid] = Dossier(record)
        for uid, dossier in list(self._dossiers.items()):
            dossier.update(self._agents, listing, replies, relisted=listing is not self._listing)
            # A deleted rank may be the culprit, so it counts for as long as its agent speaks of it.
            if dossier.record.gone and not (dossier.gang and (dossier.answer or dossier.pending)):
                del self._dossiers[uid]
        self._listing = listing
        dossiers = [dossier for dossier in self._dossiers.values() if dossier.pod.watched]
        self._agents.list_if_due(max((d.missed_lease_at(listing) for d in dossiers), default=-math.inf))
        self._agents.ask_if_due(_questions(dossiers, listing))
        if self._feed.synced:
            self._judge_gangs(dossiers)

        unheard = [d for d in dossiers if d.agent in listing.leases and not (d.answer or d.pod.finished)]
        failing = {name for name, reply in replies.items() if reply.failures}
        if listed:
            self._first_listed_at = min(self._first_listed_at, time.monotonic())
        # In a large fleet there is always a new pod, so only those of the first listing are waited for.
        caught_up = not any(d.pending and d.pod.seen_at <= self._first_listed_at for d in dossiers)
        self.picture = Picture(
            # Of two pods that have had one name, the one that exists comes last.
            {(d.pod.namespace, d.pod.name): self._entry(d) for d in sorted(dossiers, key=_exists)},
            [judged.gang for judged in self._rulings.values() if judged.gang],
            lost=Counter(d.agent or "" for d in unheard if d.published.reason == "agent-lost"),
            unreachable=Counter(d.agent for d in unheard if d.agent and d.agent in failing),
            synced=listed and listing.time > 0 and listing.error is None and caught_up,
        )

    def _judge_gangs(self, dossiers: Iterable[Dossier]) -> None:
        gangs: dict[GangKey, list[Dossier]] = defaultdict(list)
        for dossier in dossiers:
            if key := dossier.gang:
                gangs[key].append(dossier)
        # Half a gang would be misjudged: the rank that works may be with the agent that answers last.
        self._undecided = {
            key for key in gangs.keys() - self._rulings.keys() if any(d.pending for d in gangs[key])
        }
        self._rulings = {
            key: self._judge(self._rulings.get(key), members)
            for key, members in gangs.items()
            if key not in self._undecided and any(dossier.answer for dossier in members)
        }

    def _judge(self, before: Judged | None, dossiers: Sequence[Dossier]) -> Judged:
        members = [
            fleet.Member(d.borne_out, d.pod.membership)
            for d in dossiers
            if d.pod.membership and (d.answer or not (d.pod.finished or d.pending))
        ]
        return judge(before, members, time.monotonic(), self._interval)

    def _entry(self, dossier: Dossier) -> Entry:
        pod, key = dossier.pod, dossier.gang
        judged = self._rulings.get(key) if key else None
        is_gang = judged is not None and judged.gang is not None
        ruled = judged.verdicts.get(pod.uid) if judged and is_gang and dossier.answer else None
        return Entry(
            pod,
            verdict=ruled or dossier.believed(),
            claim=ruled or dossier.answer or dossier.published,
            confirmed=dossier.confirmed,
            gang=key if is_gang or (pod.membership and pod.membership.certain) else None,
            spoken_for=ruled is not None,
            pending=dossier.pending or (key is not None and key in self._undecided),
            gone=dossier.record.gone,
        )


def _exists(dossier: Dossier) -> bool:
    return not dossier.record.gone


def _questions(dossiers: Iterable[Dossier], listing: Listing) -> dict[str, Question]:
    questions: dict[str, Question] = defaultdict(Question)
    for dossier in dossiers:
        if dossier.agent and dossier.needs_asking and listing.address(dossier.agent):
            question = questions[dossier.agent]
            question.uids.add(dossier.pod.uid)
            question.changed_at = max(question.changed_at, dossier.pod.seen_at)
    return questions

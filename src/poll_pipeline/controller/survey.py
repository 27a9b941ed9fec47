"""One round of the controller: pods, Leases and the agents' answers in, and a picture of the fleet out.

In a large fleet there is always news of some pod, so a round works only on those that it concerns.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping

from poll_pipeline.controller.agents import Agents, Listing, Question, Reply, is_about
from poll_pipeline.controller.dossier import Dossier
from poll_pipeline.controller.gangs import Gang
from poll_pipeline.controller.picture import Entry, Picture, PodName
from poll_pipeline.controller.view import GangKey
from poll_pipeline.kube.feed import PodFeed
from poll_pipeline.pod import Pod
from poll_pipeline.published import worst_first
from poll_pipeline.verdict import Verdict


class Survey:
    """`step` belongs to one thread. Any thread may read."""

    def __init__(self, feed: PodFeed, agents: Agents, interval: float) -> None:
        self.picture = Picture()
        self._feed = feed
        self._agents = agents
        self._interval = interval
        self._listing = Listing()
        self._first_listed_at = math.inf
        # By the pod's uid.
        self._dossiers: dict[str, Dossier] = {}
        self._entries: dict[PodName, Entry] = {}
        self._gangs: dict[GangKey, Gang] = defaultdict(Gang)
        # By the name of the agent's Lease.
        self._questions: dict[str, Question] = defaultdict(Question)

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
        if not self._feed.synced:
            return
        now = time.monotonic()
        self._first_listed_at = min(self._first_listed_at, now)
        listing, replies = self._agents.listing, self._agents.replies.copy()
        relisted, self._listing = listing is not self._listing, listing
        for record in self._feed.take_arrivals():
            self._open(Dossier(record))
        for dossier in [d for d in self._dossiers.values() if relisted or d.has_news(replies)]:
            self._refile(dossier, replies)
        pending = [dossier for dossier in self._dossiers.values() if dossier.pending]
        self._agents.list_if_due(max((d.missed_lease_at(listing) for d in pending), default=-math.inf))
        self._questions = defaultdict(Question, {name: q for name, q in self._questions.items() if q.uids})
        self._agents.ask_if_due(self._questions)
        self._judge_gangs(now)
        # There is always a new pod too, so only those of the first listing are waited for.
        caught_up = all(dossier.news_at > self._first_listed_at for dossier in pending)
        synced = caught_up and listing.time > 0 and listing.error is None and self._feed.error is None
        gangs = [gang.verdict for gang in self._gangs.values() if gang.verdict]
        self.picture = Picture(self._entries.copy(), gangs, synced)

    def _open(self, dossier: Dossier) -> None:
        uid = dossier.pod.uid
        # A pod that left the selector can come back, while its old gang still counts it.
        if earlier := self._dossiers.get(uid):
            if earlier.asked:
                self._questions[earlier.asked].uids.discard(uid)
            if earlier.gang:
                self._gangs[earlier.gang].remove(earlier)
        self._dossiers[uid] = dossier

    def _refile(self, dossier: Dossier, replies: Mapping[str, Reply]) -> None:
        uid, was_in, was_asked = dossier.pod.uid, dossier.gang, dossier.asked
        dossier.update(self._agents, self._listing, replies)
        # A deleted rank may be the culprit, so it counts for as long as its agent speaks of it.
        over = dossier.record.gone and not (dossier.gang and (dossier.answer or dossier.pending))
        shown = dossier.pod.watched and not over
        if was_asked:
            self._questions[was_asked].uids.discard(uid)
        if dossier.asked and shown:
            self._questions[dossier.asked].add(uid, dossier.news_at)
        if was_in and not (shown and was_in == dossier.gang):
            self._gangs[was_in].remove(dossier)
        if not shown:
            self._hide(dossier)
        elif dossier.gang:
            self._gangs[dossier.gang].put(dossier)
        else:
            self._show(dossier, None)
        if over:
            del self._dossiers[uid]

    def _judge_gangs(self, now: float) -> None:
        for key, gang in list(self._gangs.items()):
            if not gang.dossiers:
                del self._gangs[key]
            elif gang.has_news or now - gang.judged_at >= self._interval:
                gang.judge(now, self._interval)
                for dossier in gang.dossiers.values():
                    self._show(dossier, gang)

    def _show(self, dossier: Dossier, gang: Gang | None) -> None:
        pod = dossier.pod
        shown = self._entries.get(dossier.name)
        if dossier.record.gone and shown and shown.pod.uid != pod.uid:
            return
        word = gang.word_on(dossier) if gang else None
        is_gang = (gang and gang.verdict) or (pod.membership and pod.membership.certain)
        unheard = dossier.agent in self._listing.leases and not (dossier.answer or pod.finished)
        self._entries[dossier.name] = Entry(
            pod,
            verdict=word or dossier.believed(),
            claim=word or dossier.answer or dossier.published,
            confirmed=dossier.confirmed,
            gang=dossier.gang if is_gang else None,
            spoken_for=word is not None,
            pending=dossier.pending or (gang is not None and gang.undecided),
            gone=dossier.record.gone,
            lost=dossier.agent if unheard and not self._listing.is_live(dossier.agent) else None,
            unreachable=dossier.asked if unheard and dossier.reply and dossier.reply.failures else None,
        )

    def _hide(self, dossier: Dossier) -> None:
        if (shown := self._entries.get(dossier.name)) and shown.pod.uid == dossier.pod.uid:
            del self._entries[dossier.name]

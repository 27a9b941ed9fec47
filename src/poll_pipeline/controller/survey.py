"""One round of the controller: pods, Leases and the agents' answers in, and a picture of the fleet out.

In a large fleet there is always news of some pod, so a round works only on those that it concerns. The
routine, which brings every pod's figures up to date once an interval, is spread over many rounds.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping

from poll_pipeline.controller.agents import Agents, Listing, Question, Reply, is_about
from poll_pipeline.controller.dossier import Dossier
from poll_pipeline.controller.gangs import Gang
from poll_pipeline.controller.pacing import share_of_round
from poll_pipeline.controller.picture import Entry, Picture, PodName
from poll_pipeline.controller.view import GangKey
from poll_pipeline.kube.feed import PodFeed
from poll_pipeline.pod import Pod
from poll_pipeline.published import worst_first
from poll_pipeline.verdict import Verdict

_PODS_IN_A_ROUND = 400


class Survey:
    """`step` belongs to one thread. Any thread may read."""

    def __init__(self, feed: PodFeed, agents: Agents, interval: float) -> None:
        self.picture = Picture()
        # Some routine was left for the next round.
        self.behind = False
        self._feed = feed
        self._agents = agents
        self._interval = interval
        self._listing = self._swept_listing = Listing()
        # The uids of the pods that have yet to be held against that listing.
        self._unswept: deque[str] = deque()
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
        relisted = listing is not self._listing
        # The picture is called synced again only with a sound listing, and must then be so for every pod.
        mended, self._listing = listing.is_sound and not self._listing.is_sound, listing
        for record in self._feed.take_arrivals():
            self._open(Dossier(record))
        for dossier in list(self._dossiers.values()):
            if mended or (relisted and dossier.pending) or dossier.has_news(replies):
                self._refile(dossier, replies)
        share = share_of_round(len(self._dossiers), self._interval, least=_PODS_IN_A_ROUND)
        self._sweep(share, replies)
        pending = [dossier for dossier in self._dossiers.values() if dossier.pending]
        self._agents.list_if_due(max((d.missed_lease_at(listing) for d in pending), default=-math.inf))
        self._questions = defaultdict(Question, {name: q for name, q in self._questions.items() if q.uids})
        self._agents.ask_if_due(self._questions)
        self.behind = self._judge_gangs(now, share) or bool(self._unswept)
        # There is always a new pod too, so only those of the first listing are waited for.
        caught_up = all(dossier.news_at > self._first_listed_at for dossier in pending)
        synced = caught_up and listing.is_sound and self._feed.error is None
        gangs = [gang.verdict for gang in self._gangs.values() if gang.verdict]
        self.picture = Picture(self._entries.copy(), gangs, synced)

    def _sweep(self, share: int, replies: Mapping[str, Reply]) -> None:
        # A sweep is finished before the next starts, or frequent listings would never reach the last pods.
        if not self._unswept and self._swept_listing is not self._listing:
            self._swept_listing = self._listing
            self._unswept.extend(self._dossiers)
        for _ in range(min(share, len(self._unswept))):
            if dossier := self._dossiers.get(self._unswept.popleft()):
                self._refile(dossier, replies)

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

    def _judge_gangs(self, now: float, share: int) -> bool:
        """Judge all that have news, and about `share` pods of the rest. Return whether any are left waiting."""
        routine = []
        for key, gang in list(self._gangs.items()):
            if not gang.dossiers:
                del self._gangs[key]
            elif gang.has_news:
                self._judge(gang, now)
            elif gang.dated or now - gang.judged_at >= self._interval:
                routine.append(gang)
        for gang in sorted(routine, key=lambda gang: gang.judged_at):
            if share <= 0:
                return True
            self._judge(gang, now)
            share -= len(gang.dossiers)
        return False

    def _judge(self, gang: Gang, now: float) -> None:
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

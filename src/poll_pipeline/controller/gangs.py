"""A gang as the controller follows it: its members' dossiers, its history and its latest ruling."""

import math

from poll_pipeline import fleet
from poll_pipeline.controller.dossier import Dossier
from poll_pipeline.verdict import Verdict


class Gang:
    def __init__(self) -> None:
        # Both by the pod's uid.
        self.dossiers: dict[str, Dossier] = {}
        self._verdicts: dict[str, Verdict] = {}
        # None while no agent answers for it, or nothing shows that the pods work together.
        self.verdict: fleet.GangVerdict | None = None
        # Its first judgement waits for an agent.
        self.undecided = False
        # A member came, went or changed its outline. Fresher figures alone only make the ruling `dated`.
        self.has_news = self.dated = False
        self.judged_at = -math.inf
        self._outlines: dict[str, tuple[object, ...]] = {}
        self._history = fleet.GangHistory()

    def put(self, dossier: Dossier) -> None:
        uid, outline = dossier.pod.uid, dossier.outline
        self.has_news |= outline != self._outlines.get(uid)
        self.dossiers[uid], self._outlines[uid], self.dated = dossier, outline, True

    def remove(self, dossier: Dossier) -> None:
        self.dossiers.pop(dossier.pod.uid, None)
        self._outlines.pop(dossier.pod.uid, None)
        self.has_news = True

    def word_on(self, dossier: Dossier) -> Verdict | None:
        return self._verdicts.get(dossier.pod.uid) if self.verdict and dossier.answer else None

    def judge(self, now: float, interval: float) -> None:
        dossiers, self.judged_at = self.dossiers.values(), now
        self.has_news = self.dated = False
        # Half a gang would be misjudged: the rank that works may be with the agent that answers last.
        self.undecided = not self._verdicts and any(dossier.pending for dossier in dossiers)
        if self.undecided or not any(dossier.answer for dossier in dossiers):
            self.verdict, self._verdicts = None, {}
            return
        members = [
            fleet.Member(d.borne_out, d.pod.membership)
            for d in dossiers
            if d.pod.membership and self._seats(d)
        ]
        self._history, verdicts, self.verdict = fleet.judge_gang(self._history, members, now, interval)
        self._verdicts = {member.key: verdict for member, verdict in zip(members, verdicts, strict=True)}

    def _seats(self, dossier: Dossier) -> bool:
        """Without an answer, a pod that has ended has left, and a new one has yet to join."""
        if dossier.answer:
            return True
        return not dossier.pod.finished and (dossier.pod.uid in self._verdicts or not dossier.pending)

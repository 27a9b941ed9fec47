"""The webhook's messages on a gang's steps: one for an episode, however many members show it."""

from poll_pipeline.controller.view import FleetPod, FleetView, GangKey
from poll_pipeline.publishing.episodes import Episode, Followed, follow_episodes, inherited_episodes
from poll_pipeline.publishing.sinks import Sinks
from poll_pipeline.verdict import ENDINGS, Verdict

# A member's verdict can be this many intervals old when the controller first writes it to the pod.
_LAG_INTERVALS = 3


class GangAdvisories:
    def __init__(self, sinks: Sinks, interval: float) -> None:
        self._sinks = sinks
        self._lag = _LAG_INTERVALS * interval
        # By the pod's uid.
        self._episodes: dict[str, dict[str, Episode]] = {}
        self._term: int | None = None

    def tell(self, view: FleetView, now: float) -> None:
        if not view.leading():
            return
        if view.term != self._term:
            self._term, self._episodes = view.term, {}
        members = [(pod, pod.gang) for pod in view.members if pod.gang and pod.verdict.status not in ENDINGS]
        self._episodes = {member.pod.uid: self._recall(member, now) for member, _ in members}
        news: dict[tuple[GangKey, str], tuple[Verdict, str]] = {}
        sent: set[tuple[GangKey, str]] = set()
        for member, gang in members:
            episodes, due = Followed(self._episodes[member.pod.uid], {})
            if member.confirmed and member.verdict.gang:
                episodes, due = follow_episodes(episodes, member.verdict)
                self._episodes[member.pod.uid] = episodes
            sent |= {(gang, name) for name, episode in episodes.items() if episode.sent and name not in due}
            for name, delivery_id in due.items():
                news.setdefault((gang, name), (member.verdict, delivery_id))
        for gang, name in sorted(news.keys() - sent):
            self._sinks.put(gang, *news[gang, name], name)

    def _recall(self, member: FleetPod, now: float) -> dict[str, Episode]:
        if (known := self._episodes.get(member.pod.uid)) is not None:
            return known
        written = member.pod.word and member.pod.word.advised
        by_a_predecessor = written and written.time.timestamp() < now - self._lag
        return inherited_episodes(written, now) if written and by_a_predecessor else {}

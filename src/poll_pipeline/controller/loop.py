"""The controller's three loops. Each has a thread, so that none waits for another's network."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from poll_pipeline.controller.agents import Agents
from poll_pipeline.controller.election import Election
from poll_pipeline.controller.scribe import Scribe
from poll_pipeline.controller.survey import Survey
from poll_pipeline.controller.view import Duty, FleetView
from poll_pipeline.kube.feed import PodFeed
from poll_pipeline.pod import Pod
from poll_pipeline.verdict import Verdict

_log = logging.getLogger(__name__)
# Changes that come together are taken in one round.
_GLANCE_SECONDS = 0.05
_LONGEST_REST_SECONDS = 0.25
_HUNG_SECONDS = 60.0


class Controller:
    """One that stands by surveys the fleet too, so that it can serve, and knows each gang's past."""

    def __init__(
        self, feed: PodFeed, agents: Agents, election: Election, interval: float, duties: Sequence[Duty]
    ) -> None:
        self.survey = Survey(feed, agents, interval)
        self.scribe = Scribe(feed.kube, election.name, self.leading)
        self._feed = feed
        self._agents = agents
        self._election = election
        self._interval = interval
        self._duties = duties
        self._stop = threading.Event()
        self._surveyed_at = time.monotonic()
        self._news: object = None
        self._ready = False
        self._feed_trouble: str | None = None

    def healthy(self) -> bool:
        return time.monotonic() - self._surveyed_at < _HUNG_SECONDS

    def ready(self) -> bool:
        return self._ready and self.healthy()

    def leading(self) -> bool:
        return self._election.leading() and self.ready()

    def start(self) -> None:
        threading.Thread(target=self._follow_pods, name="pods", daemon=True).start()
        for work, pause in (
            (self._survey, _GLANCE_SECONDS),
            (self._campaign, self._election.period),
            (self._do_duties, self._interval),
        ):
            threading.Thread(target=self._repeat, args=(work, pause), daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        self._feed.stop()
        self._election.resign()

    def _follow_pods(self) -> None:
        self._feed.refresh()
        self._feed.start()

    def _repeat(self, work: Callable[[], None], pause: float) -> None:
        while True:
            try:
                work()
            except Exception:
                _log.exception("a round failed")
                self._stop.wait(1.0)
            if self._stop.wait(pause):
                return

    def _survey(self) -> None:
        news = (self._feed.changes, self._feed.synced, self._agents.changed_at)
        rested = time.monotonic() - self._surveyed_at >= _LONGEST_REST_SECONDS
        if news == self._news and not (rested or self.survey.behind):
            return
        self.survey.step()
        self._news, self._surveyed_at = news, time.monotonic()
        self._ready |= self.survey.picture.synced
        if self.leading() and self.survey.picture.synced:
            self.scribe.write(self.survey.picture)
        trouble = str(self._feed.error) if self._feed.error else None
        if trouble and trouble != self._feed_trouble:
            _log.warning("cannot list the pods: %s", trouble)
        self._feed_trouble = trouble

    def _campaign(self) -> None:
        # One that cannot see the fleet must leave the Lease to one that can.
        if self.ready():
            self._election.campaign()

    def _do_duties(self) -> None:
        for duty in self._duties:
            if self.leading():
                picture = self.survey.picture
                try:
                    duty(FleetView(picture.members(), picture.synced, self._confirm, self.leading))
                except Exception:
                    _log.exception("a duty failed")

    def _confirm(self, pod: Pod) -> Verdict | None:
        verdict = self.survey.confirm(pod)
        return verdict if self.leading() else None

"""Sends the webhook the advisories on a workload's steps, and remembers which it has sent."""

import time
from collections.abc import Callable

from poll_pipeline.agent.news import News
from poll_pipeline.publishing.episodes import follow_episodes, inherited_episodes
from poll_pipeline.publishing.sinks import WEBHOOK
from poll_pipeline.sources.protocols import Source
from poll_pipeline.verdict import Verdict
from poll_pipeline.watching.history_store import HistoryStore


class AdvisoryNews:
    def __init__(self, source: Source, store: HistoryStore | None, published: Verdict | None) -> None:
        """`published` is the verdict that an earlier agent left on the pod."""
        self._source = source
        self._store = store
        stored = store.recall_episodes(source) if store else None
        if stored is None:
            stored = inherited_episodes(published, time.time()) if published else {}
        self._episodes = stored

    def is_current(self, advisory: str, at: float) -> bool:
        """Whether that time is in the advisory's present episode."""
        return advisory in self._episodes and self._episodes[advisory].since <= at

    def announce(self, verdict: Verdict, send: Callable[[News], None]) -> None:
        episodes, due = follow_episodes(self._episodes, verdict)
        for advisory, delivery_id in due.items():
            send(News(WEBHOOK, self._source.key, delivery_id, verdict, advisory))
        if episodes != self._episodes:
            self._episodes = episodes
            if self._store:
                self._store.save_episodes(self._source, episodes)

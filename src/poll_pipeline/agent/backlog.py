"""What an agent owes its listeners even after the pod has gone: undelivered messages, and recent deaths."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeVar

from pydantic import TypeAdapter

from poll_pipeline.agent.news import News
from poll_pipeline.agent.unsent import UnsentOnLease, parse_unsent
from poll_pipeline.publishing.changes import notification_key
from poll_pipeline.util.digests import digest
from poll_pipeline.verdict import Verdict
from poll_pipeline.watching.state_directory import StateDirectory

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Death:
    verdict: Verdict
    owner: str
    # In seconds since 1970.
    ended: float
    # The workload will not run again.
    final: bool


@dataclass(frozen=True, slots=True)
class _StoredNews:
    format: Literal[1]
    # Gives the order, which a clock that can jump would not.
    number: int
    news: News


@dataclass(frozen=True, slots=True)
class _StoredDeath:
    format: Literal[1]
    death: Death


_NEWS, _DEATH = TypeAdapter(_StoredNews), TypeAdapter(_StoredDeath)


class Backlog:
    """Each entry is a file. Messages are also noted on the Lease, which outlasts a directory that fails."""

    def __init__(self, directory: StateDirectory | None, on_lease: UnsentOnLease | None = None) -> None:
        self._directory = directory
        self._on_lease = on_lease
        self._recalled: set[str] = set()
        # By subject and sink, the notification key of the last message that a predecessor left.
        self._told: dict[str, dict[str, str]] = {}
        self._told_at: dict[tuple[str, str], datetime] = {}
        self._numbers = itertools.count()
        # When each ended, by the name of its file.
        self._deaths: dict[str, float] = {}

    def recall_news(self) -> list[News]:
        """Oldest first. Call it before any is added."""
        stored = sorted(self._recall("news", _NEWS), key=lambda entry: entry.number)
        self._numbers = itertools.count(stored[-1].number + 1 if stored else 0)
        return [self._take_over(entry.news) for entry in stored]

    def recall_from_lease(self, text: str) -> list[News]:
        """Those in `text` that were not on disk, oldest first."""
        missing = [self._take_over(news) for news in parse_unsent(text) if news.key not in self._recalled]
        if self._on_lease:
            self._on_lease.inherit(text)
        return missing

    def take_told(self, subject: str) -> dict[str, str]:
        """What the recalled messages tell each sink. A predecessor may have failed to store that."""
        return self._told.pop(subject, {})

    def add(self, news: News) -> None:
        if self._directory:
            content = _NEWS.dump_json(_StoredNews(1, next(self._numbers), news))
            self._directory.write(_news_file(news), content, urgent=news.sink != "event")
        if self._on_lease:
            self._on_lease.add(news)

    def settle(self, news: News) -> None:
        """Any thread may call it."""
        if self._directory:
            self._directory.remove(_news_file(news))
        if self._on_lease:
            self._on_lease.settle(news)

    def recall_deaths(self) -> list[Death]:
        deaths = [entry.death for entry in self._recall("death", _DEATH)]
        self._deaths |= {_death_file(death): death.ended for death in deaths}
        return deaths

    def add_death(self, death: Death) -> None:
        """It replaces an earlier death under the same pod's name."""
        if self._directory:
            self._deaths[_death_file(death)] = death.ended
            self._directory.write(_death_file(death), _DEATH.dump_json(_StoredDeath(1, death)))

    def expire_deaths(self, oldest: float) -> None:
        for name, ended in list(self._deaths.items()):
            if ended <= oldest and self._directory:
                del self._deaths[name]
                self._directory.remove(name)

    def _take_over(self, news: News) -> News:
        self._recalled.add(news.key)
        about = news.subject, news.sink
        if news.advisory is None and news.verdict.time >= self._told_at.setdefault(about, news.verdict.time):
            self._told_at[about] = news.verdict.time
            self._told.setdefault(news.subject, {})[news.sink] = notification_key(news.verdict)
        if self._on_lease:
            self._on_lease.add(news)
        return news

    def _recall(self, kind: str, adapter: TypeAdapter[_T]) -> Iterator[_T]:
        if directory := self._directory:
            for draft in directory.names(f"{kind}-*.json.draft"):
                directory.remove(draft)
            yield from filter(None, (directory.read(n, adapter) for n in directory.names(f"{kind}-*.json")))


def _news_file(news: News) -> str:
    return f"news-{news.key}.json"


def _death_file(death: Death) -> str:
    return f"death-{digest(death.verdict.workload.namespace, death.verdict.workload.pod)}.json"

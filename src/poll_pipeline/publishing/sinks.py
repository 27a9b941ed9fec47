"""Where messages go. Agents, the controller, `run` and `watch` all send theirs through `Sinks`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from poll_pipeline.publishing.changes import is_alarm, only_ends_an_alarm
from poll_pipeline.publishing.outbox import Outbox
from poll_pipeline.publishing.webhook import Webhook
from poll_pipeline.settings import Settings
from poll_pipeline.verdict import STALLS, Verdict

WEBHOOK = "webhook"


class Sink(Protocol):
    def post(self, verdict: Verdict, delivery_id: str, advisory: str | None = None) -> None:
        """Deliver one message, or raise DeliveryError. With `verdict.gang`, it is about the whole gang."""


@dataclass(slots=True)
class _Stall:
    # Where its alarm went. The end goes there too, even if the pod's labels have changed.
    sink: str
    heard: bool = False


class Sinks:
    """Sends each message to the first route that matches, or else to `webhook_url`.

    Each sink has its own outbox and thread, so one that is down holds up no other.
    """

    def __init__(self, settings: Settings) -> None:
        self._routes = {f"{WEBHOOK}/{route.name}": route for route in settings.webhook_routes}
        secret, body_format = settings.webhook_secret, settings.webhook_format
        self._sinks: dict[str, Sink] = {
            name: Webhook(route.url, route.secret or secret, route.format or body_format)
            for name, route in self._routes.items()
        }
        if settings.webhook_url:
            self._sinks[WEBHOOK] = Webhook(settings.webhook_url, secret, body_format)
        self.outboxes = {name: Outbox(name) for name in self._sinks}
        # By subject, until the message that ends it.
        self._stalls: dict[Hashable, _Stall] = {}

    def put(
        self,
        subject: Hashable,
        verdict: Verdict,
        delivery_id: str,
        advisory: str | None = None,
        *,
        settled: Callable[[], None] = lambda: None,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Never waits. Messages on one subject arrive in order.

        `wanted` is asked before each attempt. `settled` is called once the message has arrived or is given up.
        """
        name, stall = self._route(verdict), None if advisory else self._stalls.pop(subject, None)
        name = stall.sink if stall and not is_alarm(verdict) else name
        if name not in self._sinks:
            settled()
            return
        if verdict.status in STALLS and not advisory:
            stall = self._stalls[subject] = stall if stall and stall.sink == name else _Stall(name)

        def send() -> None:
            # The alarm may have been refused, or pushed out of a full outbox.
            pointless = stall and not stall.heard and only_ends_an_alarm(verdict)
            if wanted() and not pointless:
                self._sinks[name].post(verdict, delivery_id, advisory)
            if stall:
                stall.heard = True

        self.outboxes[name].put(subject, send, settled)

    def has_sink_for(self, verdict: Verdict) -> bool:
        return self._route(verdict) in self._sinks

    def _route(self, verdict: Verdict) -> str:
        namespace, labels = verdict.workload.namespace, verdict.labels
        return next(
            (name for name, route in self._routes.items() if route.matches(namespace, labels)), WEBHOOK
        )

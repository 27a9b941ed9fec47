"""The bill and a suspect node on the page, from made-up bills."""

import time

import pytest

from poll_pipeline.bill.charges import Charge
from poll_pipeline.bill.record import GpuBill, IncidentCost
from poll_pipeline.bill.suspects import NodeFailure
from poll_pipeline.web.source import IncidentListing
from tests.web.made_up import Document, bad_night, serve
from tests.web.test_site import as_pod, review


@pytest.fixture
def port():
    now, fleet = time.time(), bad_night()

    def bill(namespace, idle_hours, **more):
        team = (("team", f"<b>{namespace}"),)
        spans = {"held": 100, "idle": idle_hours}
        charges = [
            Charge(cause, now - 7200, now - 3600, hours * 3600, team) for cause, hours in spans.items()
        ]
        return GpuBill(namespace=namespace, name="today", updated_at=now, charges=charges, **more)

    failures = {
        name: IncidentCost(node_failure=NodeFailure("gpu-99", now, "hardware", "speech", f"Job/{name}"))
        for name in ("red", "green", "blue")
    }
    bills = [bill("vision", 10), bill("speech", 30, incidents=failures)]
    fleet.incidents = lambda: IncidentListing(bills=bills)
    server = serve(fleet, review)
    yield server.port
    server.close()


def text(port, path, token):
    return Document(as_pod(port, path, token)[1]).text


def test_the_totals_are_of_the_namespaces_that_the_caller_may_see(port):
    whole, own = (text(port, "/incidents", token) for token in ("admin", "vision"))
    facts = ("40.0 GPU-hours lost", "Of 200.0 GPU-hours held, 20.0% were lost.", "<b>speech 30.0 30.0%")
    assert [fact for fact in facts if fact not in whole] == []
    assert ("Of 100.0 GPU-hours held, 10.0% were lost." in own, "speech" in own) == (True, False)


def test_the_front_names_a_suspect_node_to_those_who_may_see_its_failures(port):
    line = "3 unrelated jobs failed there in the last 7 days (hardware)."
    assert [line in text(port, "/", token) for token in ("admin", "speech", "vision")] == [True, True, False]
    assert "Suspect node gpu-99" in text(port, "/", "admin")

"""The labels under which incidents are recorded and gangs' messages are routed."""

from collections.abc import Sequence
from dataclasses import replace

from poll_pipeline.controller.view import FleetPod, FleetView
from poll_pipeline.model.labels import chosen_labels, gang_labels


def with_labels(view: FleetView, names: Sequence[str]) -> FleetView:
    """Takes them from the pods, since an annotation can be forged. Each member gets its whole gang's."""
    if not names:
        return view
    shared = gang_labels(((m.gang, m.pod) for m in (*view.members, *view.deleted_dead) if m.gang), names)

    def labelled(member: FleetPod) -> FleetPod:
        labels = shared[member.gang] if member.gang else chosen_labels(member.pod, names)
        same = labels == member.verdict.labels
        return member if same else replace(member, verdict=replace(member.verdict, labels=labels))

    members, dead = (tuple(map(labelled, pods)) for pods in (view.members, view.deleted_dead))
    return replace(view, members=members, deleted_dead=dead)

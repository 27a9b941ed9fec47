"""A member whose node is lost says nothing more, so its silence has to be read from Kubernetes."""

from collections.abc import Mapping
from dataclasses import replace

from poll_pipeline.gangs.history import Blame, Member, MemberHistory
from poll_pipeline.gangs.terms import advances
from poll_pipeline.model.reasons import Reason
from poll_pipeline.util.formatting import count
from poll_pipeline.verdict import Gang, Remedy, Status, Verdict

_SEE_TO_THE_NODE = Remedy(
    None, None, "Check the node. If it is not coming back, delete it and restart the job."
)


def marked_if_lost(member: Member) -> Member:
    """Both must hold: a kubelet can hang beside a healthy job, and an agent can be down on a healthy node."""
    verdict = member.verdict
    if not member.membership.node_silent or verdict.status is not Status.UNKNOWN:
        return member
    summary = (
        f"Its node {verdict.workload.node} has stopped reporting to Kubernetes, and the pod can't be probed."
    )
    lost = replace(verdict, reason=Reason.NODE_LOST.value, summary=summary, remedy=_SEE_TO_THE_NODE)
    return replace(member, verdict=lost)


def with_culprits_finding(place: Gang, culprit: Verdict | None) -> Gang:
    """A culprit that is lost or removed opens no incident, so the others' verdicts carry what is known of it."""
    if culprit is None or culprit.status is not Status.UNKNOWN:
        return place
    return replace(place, culprit_summary=culprit.summary, culprit_remedy=culprit.remedy)


def blame_for_lost_node(tracks: Mapping[str, MemberHistory]) -> Blame | None:
    """None while any member works: the node may be cut off from the control plane alone, or the job elastic."""
    lost = {key: track for key, track in tracks.items() if track.verdict.reason == Reason.NODE_LOST}
    if not lost or any(advances(track.verdict) for track in tracks.values()):
        return None
    key = min(lost, key=lambda key: lost[key].pod)
    others = len({track.verdict.workload.node for track in lost.values()}) - 1
    company = f", along with {count(others, 'other node')}" if others else ""
    return Blame(key, lost[key].pod, f"is on {lost[key].verdict.workload.node}, which was lost{company}")

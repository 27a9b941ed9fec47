"""Gangs: pods that work in step, and so fail together. Pure: no clock and no I/O."""

from poll_pipeline.fleet.gangs import Gangs
from poll_pipeline.fleet.history import GangHistory, Member
from poll_pipeline.fleet.membership import membership_of
from poll_pipeline.fleet.step import GangVerdict, Ruling, judge_gang

__all__ = ["GangHistory", "GangVerdict", "Gangs", "Member", "Ruling", "judge_gang", "membership_of"]

"""What is remembered of a job's present run, and of the restarts before it."""

from dataclasses import dataclass, field, replace

from poll_pipeline.engine.restarts.hangs import Hang
from poll_pipeline.engine.restarts.places import Place
from poll_pipeline.engine.restarts.processes import Turnover
from poll_pipeline.util.formatting import timestamp
from poll_pipeline.verdict import Restart, Stack


@dataclass(frozen=True, slots=True, kw_only=True)
class RestartMemory:
    """Stored with the history, so a field is only ever added, with a default."""

    hang: Hang | None = None
    turnover: Turnover = field(default_factory=Turnover)
    place: Place | None = None
    # On the watcher's wall clock.
    stepped_at: float | None = None
    # Since its last step, the log has told of an evaluation, a checkpoint or an ending.
    wound_down: bool = False
    # The latest restart while it is recent, where the run before it ended, and that run's last stacks.
    restart: Restart | None = None
    ended_at: Place | None = None
    stacks: tuple[Stack, ...] = ()
    # The job's seconds of work at that restart.
    worked: float = 0.0
    # How many runs in a row have failed, and the furthest that any of them got.
    in_a_row: int = 0
    furthest: Place | None = None

    def failures_in_a_row(self, place: Place | None) -> tuple[int, Place | None]:
        """With one more at `place`."""
        further = place is not None and (self.furthest is None or place.is_past(self.furthest))
        return (1, place) if further or not self.in_a_row else (self.in_a_row + 1, self.furthest)

    def restarted(
        self, time: float, worked: float, *, in_place: bool, counts: bool = True
    ) -> "RestartMemory":
        """For the run that began at `time`. `counts`: toward a crash loop."""
        # A run that failed before its first step has added nothing to what must be repeated.
        unresumed = self.restart is not None and self.restart.resumed is None
        place = self.place or (self.ended_at if unresumed else None)
        in_a_row, furthest = self.failures_in_a_row(self.place) if counts else (0, None)
        finding = self.hang.finding if self.hang else None
        restart = Restart(
            time=timestamp(time),
            in_place=in_place,
            in_a_row=max(in_a_row, 1),
            step=place.step if place else None,
            ranks=finding.ranks if finding else None,
        )
        return RestartMemory(
            turnover=self.turnover.settled(restarted=True),
            restart=restart,
            ended_at=place,
            stacks=finding.stacks if finding else (),
            worked=worked,
            in_a_row=in_a_row,
            furthest=furthest,
        )

    def resumed(self, time: float, first: Place | None) -> "RestartMemory":
        """The new run logged its `first` step at `time`, or has none and works."""
        if self.restart is None:
            return self
        steps = self.ended_at.repeats(first) if self.ended_at and first else 0
        seconds = round(steps * self.ended_at.step_seconds, 1) if self.ended_at else 0.0
        moment = max(self.restart.time, timestamp(time))
        restart = replace(self.restart, resumed=moment, repeated_steps=steps, repeated_seconds=seconds)
        return replace(self, restart=restart)

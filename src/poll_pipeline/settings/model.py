"""Every setting and its default. `make schema` copies the descriptions into docs/settings.md."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from poll_pipeline.settings.fields import (
    Globs,
    Items,
    LabelNames,
    LinePatterns,
    PathText,
    Patterns,
    PhaseWindows,
    Positive,
    Url,
    Window,
    ZonedTime,
)
from poll_pipeline.settings.routes import Route, WebhookFormat
from poll_pipeline.util.durations import Duration
from poll_pipeline.util.formatting import describe_duration
from poll_pipeline.util.patterns import LinePattern, Pattern, group_count
from poll_pipeline.verdict import Signal

ENV_PREFIX = "POLL_PIPELINE_"

# Tools that people leave running beside a job. Their activity says nothing about it.
_BYSTANDERS = (
    "wandb-core", "wandb-service*", "wandb", "wandb-symon", "wandb-xpu", "gpu_stats",
    "tensorboard", "tensorboard_data_server",
    "nvidia-smi", "top", "htop", "btop", "atop", "iotop", "nvtop", "nvitop", "gpustat", "glances",
    "watch", "tail", "less", "more", "man", "sshd", "sshd-session", "tmux*", "screen", "SCREEN",
    "vi", "vim", "vim.*", "nvim", "nano", "emacs*",
)  # fmt: skip


class Settings(BaseSettings):
    """How to probe and judge. Arguments override `POLL_PIPELINE_*` variables, and those the defaults."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        enable_decoding=False,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
    )

    # Longer than the silent retries of download libraries, the slowest of which waits about 5 minutes.
    stall_after: Window = Field(
        default=900.0, description="The window: how long without progress makes a stall."
    )
    # Left unset, it shrinks with a short window, so that a window always holds at least ten ticks.
    interval: Annotated[Duration, Field(ge=0.1, le=86400)] = Field(
        default_factory=lambda given: min(15.0, given.get("stall_after", 900.0) / 10),
        description="The time between ticks; at most a tenth of the window unless set.",
    )
    # nvidia-smi takes seconds on a large node without persistence mode.
    probe_timeout: Annotated[Duration, Field(ge=0.1, le=3600)] = Field(
        default=10.0, description="How long a probe or request may take."
    )

    phase_pattern: Pattern = Field(
        default=r"\[phase=([\w.-]{1,64})\]",
        description="The log line that starts a phase. Its group is the name.",
    )
    phase_windows: PhaseWindows = Field(default={}, description="A window for each named phase.")
    quiet_until: ZonedTime | None = Field(
        default=None, description="The end of a declared wait, with its time zone."
    )
    profile: Literal["auto", "job", "service"] = Field(
        default="auto",
        description="A `service` never stalls while Ready; a `job` can. "
        "`auto` treats Deployments, notebooks and model servers as services.",
    )

    progress_pattern: LinePattern | None = Field(
        default=None, description="A log line that must keep recurring."
    )
    progress_timeout: Window | None = Field(
        default=None, description="How long that may take, if not the window."
    )
    first_progress_timeout: Window | None = Field(
        default=None, description="How long its first match may take."
    )
    progress_end_pattern: LinePattern | None = Field(
        default=None, description="The log line after which no progress is due."
    )
    failure_patterns: LinePatterns = Field(default=(), description="Log lines that mean the job has failed.")
    learn_window: bool = Field(default=False, description="Shrink the window to fit the job's pauses.")

    # The timers of a deadlocked process burn about 0.015 cores.
    cpu_floor_min: Positive = Field(default=0.05, description="The lowest CPU floor, in cores.")
    # One busy thread must clear the floor, however parallel the job was before.
    cpu_floor_max: Annotated[Positive, Field(le=0.9)] = Field(
        default=0.5, description="The highest CPU floor, up to 0.9."
    )
    cpu_floor_share: Annotated[float, Field(ge=0, le=1)] = Field(
        default=0.1, description="The CPU floor's share of the job's peak."
    )
    gpu_floor: Annotated[float, Field(ge=0, lt=100)] = Field(
        default=5.0, description="The percentage above which a GPU is busy."
    )
    # Heartbeats and health checks stay below it.
    network_floor: Positive = Field(default=8000.0, description="Bytes a second that count as progress.")
    io_floor: Positive = Field(default=8000.0, description="The same, for reads and writes.")
    signals_off: Items[Signal] = Field(default=(), description="Signals to leave out of every rule.")

    stacks: bool = Field(default=True, description="Read a quiet job's stacks, and allow `explain`.")
    sampling: bool = Field(default=True, description="Sample busy threads to find busy waits.")
    early_verdicts: bool = Field(default=True, description="Report a proven hang before the window ends.")
    keep_error_text: bool = Field(default=True, description="Keep a failure's traceback in its incident.")

    log_globs: Globs = Field(default=(), description="Log files, besides the container's log.")
    output_globs: Globs = Field(
        default=(),
        description="Files that progress modifies. A directory shows only added or removed entries.",
    )
    ignore_log_patterns: Patterns = Field(default=(), description="Log lines that are not progress.")
    ignore_processes: Items[Annotated[str, Field(max_length=128)]] = Field(
        default=_BYSTANDERS,
        description="Programs, Python scripts or modules that never count. Replaces the default.",
    )

    container: str | None = Field(default=None, description="The container to judge.")
    pid_file: PathText | None = Field(
        default=None, description="A file that starts with the main process's PID."
    )
    match: Pattern | None = Field(default=None, description="A pattern for the main process's command line.")
    # Off by default, because an ephemeral container cannot be removed from its pod.
    ephemeral_image: str | None = Field(
        default=None, description="The image for probing pods without a shell."
    )

    state_dir: Path | None = Field(
        default=None, description="Where history is kept. Give each agent its own."
    )

    # Long enough for an alert to fire on a pod that crashed and was deleted at once.
    retain: Annotated[Duration, Field(ge=0, le=7 * 86400)] = Field(
        default=600.0, description="How long an ended pod's verdict and metrics last."
    )
    # A change is a difference in more than a verdict's figures.
    print_verdicts: Literal["all", "changes"] = Field(
        default="all", description="With `changes`, an agent prints only verdicts that changed."
    )
    # An agent that misses three renewals is lost.
    lease_interval: Annotated[Duration, Field(ge=1, le=3600)] = Field(
        default=60.0, description="The time between renewals of an agent's Lease."
    )
    # A controller that was killed is replaced after this long. Kubernetes' own controllers use the same.
    takeover_after: Annotated[Duration, Field(ge=1, le=3600)] = Field(
        default=15.0, description="How long the leading controller's Lease lasts."
    )
    pod_labels: LabelNames = Field(
        default=(), description="Pod labels to copy into verdicts, metrics, alerts and incidents."
    )
    # Anyone who reaches the port may read /metrics, and a function's name is a tenant's code.
    stacks_in_metrics: bool = Field(
        default=False, description="Name a stall's function in `/metrics`, and so in alerts."
    )
    # The URL of a chat service's webhook is itself a credential.
    webhook_url: Url | None = Field(
        default=None, repr=False, description="Where changes are posted. Never logged."
    )
    webhook_secret: SecretStr | None = Field(
        default=None, description="The key that signs them. Never logged."
    )
    webhook_format: WebhookFormat = Field(default="json", description="`json` or `slack`.")
    webhook_routes: Items[Route] = Field(
        default=(), repr=False, description="Other webhooks, by namespace or label. Never logged."
    )
    webhook_gangs: bool = Field(
        default=True, description="A controller sends one message per gang, in place of its members'."
    )
    # They are then served only through a port-forward, or to a token that may get the pods.
    close_verdicts: bool = Field(default=False, description="Refuse strangers even a redacted verdict.")
    dcgm_url: Url | None = Field(default=None, description="The URL of dcgm-exporter's metrics.")
    # Whoever may create pods there is trusted with its readings.
    dcgm_namespaces: Items[str] = Field(
        default=("gpu-operator", "nvidia-gpu-operator", "gke-managed-system", "kube-system"),
        description="Where a node agent looks for dcgm-exporter.",
    )
    proc_root: Path = Field(
        default=Path("/proc"), description="Where a node agent or sidecar finds processes."
    )
    pod_logs: Path = Field(
        default=Path("/var/log/pods"), description="Where a node agent finds container logs."
    )

    @property
    def has_log_rules(self) -> bool:
        return bool(self.progress_pattern or self.failure_patterns)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.cpu_floor_min > self.cpu_floor_max:
            raise ValueError("cpu_floor_min is above cpu_floor_max")
        if self.pid_file and self.match:
            raise ValueError("pid_file and match both name the main process; give one")
        if group_count(self.phase_pattern) != 1:
            raise ValueError("phase_pattern needs exactly one group, around the phase's name")
        if set(self.signals_off) == set(Signal):
            raise ValueError("signals_off leaves no signal to judge by")
        if len({route.name for route in self.webhook_routes}) < len(self.webhook_routes):
            raise ValueError("two of webhook_routes have the same name")
        if unknown := {name for route in self.webhook_routes for name in route.labels} - {*self.pod_labels}:
            raise ValueError(f"webhook_routes asks for the label {min(unknown)}; add it to pod_labels")
        return self


def surprises(settings: Settings) -> list[str]:
    """Describe settings that are legal, but unlikely to be meant."""
    found = []
    if settings.interval > settings.stall_after / 3:
        found.append(
            f"an interval of {describe_duration(settings.interval)} leaves fewer than three ticks "
            f"in a window of {describe_duration(settings.stall_after)}"
        )
    if Signal.CPU in settings.signals_off:
        found.append("with the cpu signal off, a job that computes in silence is called stalled")
    if settings.has_log_rules and Signal.LOGS in settings.signals_off:
        found.append("with the logs signal off, progress_pattern and failure_patterns have no effect")
    if not settings.progress_pattern:
        names = ("progress_timeout", "first_progress_timeout", "progress_end_pattern")
        found += [
            f"{name} has no effect without a progress_pattern" for name in names if getattr(settings, name)
        ]
    return found

"""The settings that a pod gives itself."""

from collections.abc import Mapping
from datetime import datetime

from poll_pipeline.settings.loading import field_name, with_each_valid
from poll_pipeline.settings.model import Settings

ANNOTATION_PREFIX = "poll-pipeline/"

# Tenants write annotations, so these reach only what concerns their own pod.
TENANT_SETTINGS = frozenset(
    {
        "stall_after", "phase_windows", "phase_pattern", "quiet_until", "profile",
        "cpu_floor_min", "cpu_floor_max", "cpu_floor_share", "gpu_floor", "network_floor", "io_floor",
        "log_globs", "output_globs", "ignore_log_patterns", "ignore_processes",
        "container", "pid_file", "match", "stacks", "sampling", "early_verdicts", "signals_off",
        "progress_pattern", "progress_timeout", "first_progress_timeout", "progress_end_pattern",
        "failure_patterns", "learn_window", "keep_error_text",
    }
)  # fmt: skip
# Annotations under the prefix that carry something other than a setting.
_OTHER_ANNOTATIONS = frozenset({"verdict", "watch", "gang", "gang_verdict", "recover", "explain"})
_LONGEST_ANNOTATION = 4096


def setting_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """Those of a pod's annotations that are meant as settings."""
    return {
        key: value
        for key, value in annotations.items()
        if key.startswith(ANNOTATION_PREFIX)
        and field_name(key.removeprefix(ANNOTATION_PREFIX)) not in _OTHER_ANNOTATIONS
    }


def declares_a_wait(annotations: Mapping[str, str], now: float) -> bool:
    return end_of_declared_wait(annotations, now) is not None


def end_of_declared_wait(annotations: Mapping[str, str], now: float) -> datetime | None:
    wait = {key: value for key, value in annotations.items() if field_name(key).endswith("/quiet_until")}
    until = with_annotations(Settings.model_construct(), wait)[0].quiet_until if wait else None
    return until if until and until.timestamp() > now else None


def with_annotations(settings: Settings, annotations: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Apply a pod's annotations. A bad one is left out, and described in the returned warnings."""
    warnings, wanted, keys = [], {}, {}
    for key, value in sorted(setting_annotations(annotations).items()):
        name = field_name(key.removeprefix(ANNOTATION_PREFIX))
        if len(value) > _LONGEST_ANNOTATION:
            warnings.append(
                f"annotation {key} is ignored: it is over {_LONGEST_ANNOTATION:,} characters long"
            )
        elif name in TENANT_SETTINGS:
            wanted[name], keys[name] = value, key
        else:
            warnings.append(f"annotation {key} is ignored: it is not a setting that a pod may change")
    settings, faults = with_each_valid(dict(settings), wanted) if wanted else (settings, {})
    return settings, warnings + [f"annotation {keys[name]} is ignored: {why}" for name, why in faults.items()]

"""Which of the settings that were given a command has no use for. One that is not listed here counts as used."""

from poll_pipeline.settings.model import Settings

ONLY_FOR_DAEMONS = frozenset(
    {
        "retain", "print_verdicts", "lease_interval", "takeover_after", "stacks_in_metrics", "close_verdicts",
        "dcgm_namespaces", "proc_root", "pod_logs",
    }
)  # fmt: skip
_MESSAGE_FORM = {"webhook_secret", "webhook_format", "webhook_gangs"}
_UNUSED = {
    "run": ONLY_FOR_DAEMONS | {"state_dir", "container", "ephemeral_image", "webhook_gangs"},
    "watch": ONLY_FOR_DAEMONS | {"state_dir"},
    "check": ONLY_FOR_DAEMONS | _MESSAGE_FORM | {"webhook_url", "webhook_routes"},
}


def unused_settings(settings: Settings, command: str) -> list[str]:
    """Those that differ from their defaults."""
    unused = _UNUSED[command] | (set() if settings.webhook_url or settings.webhook_routes else _MESSAGE_FORM)
    fields = Settings.model_fields.items()
    return [name for name, field in fields if name in unused and getattr(settings, name) != field.default]

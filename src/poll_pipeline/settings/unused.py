"""Which of the settings that were given a command has no use for."""

from poll_pipeline.settings.annotations import TENANT_SETTINGS
from poll_pipeline.settings.model import Settings

_JUDGING = TENANT_SETTINGS | {"interval", "probe_timeout", "dcgm_url", "keep_error_text", "pod_labels"}
_ADDRESSES = {"webhook_url", "webhook_routes"}
_MESSAGE_FORM = {"webhook_secret", "webhook_format"}
_USED = {
    "run": _JUDGING - {"container"} | _ADDRESSES,
    "watch": _JUDGING | _ADDRESSES | {"ephemeral_image"},
    "check": _JUDGING | {"ephemeral_image", "state_dir"},
}


def unused_settings(settings: Settings, command: str) -> list[str]:
    """Those that differ from their defaults."""
    used = _USED[command]
    if any(getattr(settings, name) for name in used & _ADDRESSES):
        used |= _MESSAGE_FORM
    fields = Settings.model_fields.items()
    return [name for name, field in fields if name not in used and getattr(settings, name) != field.default]

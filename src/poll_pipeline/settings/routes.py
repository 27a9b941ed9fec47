"""The administrator's map from namespaces and pod labels to webhooks."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from poll_pipeline.settings.fields import Items, LabelValues, Url

ROUTE_NAME = r"^[A-Za-z0-9][-A-Za-z0-9_.]{0,62}$"
# A regular expression or a capital letter would match nothing, and its messages would go elsewhere in silence.
_NamespaceGlob = Annotated[str, Field(pattern=r"^[-a-z0-9*?!\[\]]+$")]
WebhookFormat = Literal["json", "slack"]


class Route(BaseModel):
    """A webhook for the pods that meet all its conditions. Namespaces and labels' values are globs."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    # Stands for the address in logs and metrics.
    name: Annotated[str, Field(pattern=ROUTE_NAME)]
    url: Url = Field(repr=False)
    namespaces: Items[_NamespaceGlob] = ()
    labels: LabelValues = {}
    # Left unset, these are `webhook_format` and `webhook_secret`.
    format: WebhookFormat | None = None
    secret: SecretStr | None = None

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not (self.namespaces or self.labels):
            raise ValueError("give namespaces or labels; webhook_url takes all other pods")
        return self

    def matches(self, namespace: str | None, labels: Mapping[str, str]) -> bool:
        placed = namespace is not None and any(fnmatchcase(namespace, glob) for glob in self.namespaces)
        labelled = all(
            name in labels and fnmatchcase(labels[name], glob) for name, glob in self.labels.items()
        )
        return labelled and (placed or not self.namespaces)

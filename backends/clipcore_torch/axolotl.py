"""clipcore's guard as a plugin of axolotl."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from clipcore_torch.transformers import guard_from_config

__all__ = ["GuardPlugin"]

_SOURCE = "the config's clipcore_guard"


class _Settings(BaseModel):
    """The schema of the plugin's key, without which axolotl would drop it from a config."""

    clipcore_guard: dict[str, Any] | None = None


class GuardPlugin(BasePlugin):  # type: ignore[misc]
    """Adds a `clipcore_torch.transformers.GuardCallback` to axolotl's trainer.

    The optional key `clipcore_guard` holds its arguments, with the rule as text and a mapping for
    a `Recovery`:

    ```yaml
    plugins:
      - clipcore_torch.axolotl.GuardPlugin
    clipcore_guard:
      rule: step_guard()
      recover: {every: 100}
    ```
    """

    def register(self, cfg: Any) -> None:
        # A mistake in the settings should raise before the model loads.
        guard_from_config(cfg.get("clipcore_guard"), _SOURCE)

    def get_input_args(self) -> str:
        return f"{__name__}.{_Settings.__name__}"

    def add_callbacks_post_trainer(self, cfg: Any, trainer: Any) -> list[Any]:
        return [guard_from_config(cfg.get("clipcore_guard"), _SOURCE)]

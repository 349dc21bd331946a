"""The rendered state of one browser window, so that responses contain only changes."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

# Maps each component to its properties.
Properties = dict[Any, dict[str, Any]]


@dataclass
class ClientState:
    """Per-session state, created on each page load.

    Attributes:
        screen: The screen to render.
        selected_tab: The tab that is open in the browser.
        error: The error message of the last event.
        revision: Counts the responses that wrote to a control. Each event reports the last one.
    """

    screen: str = ""
    selected_tab: str = ""
    error: str = ""
    revision: int = 0
    _rendered: Properties = field(default_factory=lambda: defaultdict(dict))
    _write_revisions: dict[Any, int] = field(default_factory=dict)

    def collect_edits(
        self, values: dict[Any, Any], seen_revision: int, is_user_input: bool = False
    ) -> dict[Any, Any]:
        """Return the entries of `values` that the user has changed.

        A response that was still in flight overwrites some controls, so their values are stale
        unless `is_user_input`. The next response then restores the user's edit.
        """
        edits = {}
        for control, value in values.items():
            if self._write_revisions.get(control, 0) > seen_revision:
                if is_user_input:
                    edits[control] = value
            elif value != self._rendered[control].get("value", value):
                edits[control] = self._rendered[control]["value"] = value
        return edits

    def compute_updates(self, view: Properties, controls: Container[Any]) -> Properties:
        """Return the properties in `view` that changed, and record them as rendered."""
        changes = {}
        for component, properties in view.items():
            rendered = self._rendered[component]
            if "open" not in properties:  # The user may close a panel, so a new error reopens it.
                rendered.pop("open", None)
            if delta := dict(item for item in properties.items() if item not in rendered.items()):
                changes[component] = delta
                rendered |= delta
        if written_controls := [
            component
            for component in changes
            if component in controls and "value" in changes[component]
        ]:
            self.revision += 1
            self._write_revisions |= dict.fromkeys(written_controls, self.revision)
        return changes

"""The base class and helpers of the screens. A screen renders the workbench's state."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import gradio as gr

from xrayfuse.app.background import TaskResult
from xrayfuse.app.labels import LABELS
from xrayfuse.app.templating import macros
from xrayfuse.app.workbench import Workbench

# For each component, its properties, or just its value.
View = dict[Any, Any]

MEASURE_CHOICES = [
    ("Default", ""),
    *((f"Reach a {measure}", measure) for measure in ("sensitivity", "specificity")),
]
# Tells the server which button, row or heading was clicked.
CLICK_LISTENER_JS = """element.addEventListener('click', event => {
    const clicked = event.target.closest('[data-action]');
    const {action, item} = clicked?.dataset ?? {};
    if (action) trigger('click', {name: action, item: item ?? null});
});"""


class Button(NamedTuple):
    """`action` is a key of its screen's `actions`."""

    text: str
    action: str
    is_primary: bool = False
    is_enabled: bool = True


def create_html(value: str = "", js_on_load: str | None = None, **options: Any) -> gr.HTML:
    return gr.HTML(
        value,
        html_template='<div class="region">${value}</div>',
        js_on_load=js_on_load,
        apply_default_css=False,
        **options,
    )


def build_dropdown_properties(
    values: Iterable[str], selection: str | list[str], empty_label: str = ""
) -> dict[str, Any]:
    """Return a dropdown's choices: `values`, plus any of `selection` that they lack."""
    names = dict.fromkeys([*values, *([selection] if isinstance(selection, str) else selection)])
    choices = [(name, name) for name in names if name]
    return {"choices": [(empty_label, ""), *choices] if empty_label else choices}


def render_result[T](
    result: TaskResult[T], pending_text: str, render: Callable[[T], str] | None = None
) -> str:
    """Render a progress bar, the error or the value. Without `render`, the value is HTML."""
    if result.is_pending:
        return macros.pending(pending_text)
    if result.error:
        return macros.error(result.error)
    if result.value is None:
        return ""
    return render(result.value) if render else cast(str, result.value)


class Screen:
    """A tab. Subclasses add components in `build_layout`, and fill them in `render_view`.

    Attributes:
        controls: Maps each input component to the key of its value in the workbench.
        regions: HTML components for results and buttons, which `render_view` fills.
        accordions: The accordions that `render_view` updates.
        actions: Click handlers by name. A row or a heading passes its `data-item` attribute.
        uploads: Maps each upload component to its handler.
    """

    title: str
    description: str

    def __init__(self, workbench: Workbench) -> None:
        self.workbench, self.directories = workbench, workbench.directories
        self.controls: dict[Any, str] = {}
        self.regions: list[gr.HTML] = []
        self.accordions: list[gr.Accordion] = []
        self.actions: dict[str, Callable[..., None]] = {}
        self.uploads: dict[gr.File, Callable[[list[str]], None]] = {}
        with gr.Tab(self.title, id=self.title) as self.tab:
            create_html(macros.hint(self.description))
            self.error_region = self.add_region(elem_classes="problems")
            self.build_layout()

    def build_layout(self) -> None:
        raise NotImplementedError

    def render_view(self) -> View:
        """Return the properties of each component. Omitted regions are cleared."""
        raise NotImplementedError

    def add_control(self, key: str, control_type: Any, *arguments: Any, **options: Any) -> Any:
        options = {"label": LABELS.get(key), "value": self.workbench[key]} | options
        component = control_type(*arguments, interactive=True, **options)
        self.controls[component] = key
        return component

    def add_threshold_controls(self, prefix: str, info: str) -> None:
        with gr.Row():
            options = {"label": LABELS["threshold"], "info": info}
            self.add_control(f"{prefix}measure", gr.Dropdown, MEASURE_CHOICES, **options)
            self.add_control(f"{prefix}goal", gr.Number, label="Goal, %", info="The value to meet.")

    def add_region(self, **options: Any) -> gr.HTML:
        self.regions.append(region := create_html(js_on_load=CLICK_LISTENER_JS, **options))
        return region

    def open_screen(self, title: str, precondition: Callable[[], Any] = lambda: None) -> None:
        precondition()
        self.workbench.screen = title

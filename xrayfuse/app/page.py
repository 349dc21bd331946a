"""The page with its five screens. Each event updates the workbench, then re-renders the view."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import gradio as gr

from xrayfuse.app.background import capture_errors
from xrayfuse.app.build_screen import BuildScreen
from xrayfuse.app.client_state import ClientState, Properties
from xrayfuse.app.data_screen import DataScreen
from xrayfuse.app.predict_screen import PredictScreen
from xrayfuse.app.results_screen import ResultsScreen
from xrayfuse.app.screen import Screen, View, create_html
from xrayfuse.app.templating import macros
from xrayfuse.app.train_screen import TrainScreen
from xrayfuse.app.workbench import Workbench

STYLESHEET = Path(__file__).parent / "templates" / "style.css"
# The system's fonts, so that none is fetched.
THEME = gr.themes.Base(
    font=[gr.themes.Font("system-ui"), gr.themes.Font("sans-serif")],
    font_mono=[gr.themes.Font("ui-monospace"), gr.themes.Font("monospace")],
).set(body_text_color_subdued="*neutral_500", block_title_text_color="*body_text_color")
SCREENS = (DataScreen, BuildScreen, TrainScreen, ResultsScreen, PredictScreen)


class Page:
    def __init__(self, workbench: Workbench) -> None:
        self.workbench, self._lock = workbench, Lock()
        with gr.Blocks(title="xrayfuse", analytics_enabled=False, fill_width=True) as self.blocks:
            create_html(macros.header())
            with gr.Tabs() as self.tabs:
                self.screens = {cls.title: cls(workbench) for cls in SCREENS}
            self.control_keys: dict[Any, str] = {}
            for screen in self.screens.values():
                self.control_keys |= screen.controls
            self.client = gr.State(ClientState(selected_tab=SCREENS[0].title))
            self.revision = gr.Number(0, visible="hidden")
            self.watcher = self._create_watcher()
            self._connect_events()

    def _create_watcher(self) -> gr.HTML:
        """Create a component that holds the rendered view's hash, and polls for changes."""

        def is_stale(view_hash: str) -> bool:
            screen = self.screens[view_hash.partition(" ")[0]]
            with self._lock:
                return view_hash != _compute_view_hash(screen, self._render_view(screen))

        script = STYLESHEET.with_name("watch.js").read_text("utf-8")
        return gr.HTML("", html_template="", js_on_load=script, server_functions=[is_stale])

    def _connect_events(self) -> None:
        self._register_handler([self.blocks.load, self.watcher.submit], None, [], "once")
        for screen in self.screens.values():
            self._register_handler([screen.tab.select], partial(self._enter_screen, screen), [])
            for control in screen.controls:
                # A multiselect dropdown sends no `input` for a typed value, or when it is cleared.
                # Its `change` also fires after server updates, so it does not imply user input.
                is_list = getattr(control, "multiselect", False)
                handle_edit = partial(self._handle_edit, control, not is_list)
                trigger = control.change if is_list else control.input
                inputs = [self.revision, control]
                self._register_handler([trigger], handle_edit, inputs, "always_last")
            # A click sends all control values, since it may arrive before their own events.
            clicks = [region.click for region in screen.regions]
            self._register_handler(
                clicks, partial(self._handle_click, screen), [self.revision, *screen.controls]
            )
            for upload_box, receive_files in screen.uploads.items():
                upload_event = self._register_handler(
                    [upload_box.upload], partial(self._handle_upload, receive_files), [upload_box]
                )
                upload_event.then(None, None, upload_box, js="() => null")  # Clears the box.

    def _register_handler(
        self,
        triggers: list[Any],
        handler: Callable[..., None] | None,
        inputs: list[Any],
        mode: Any = "multiple",
    ) -> Any:
        """Call `handler` with the client state, the event and the values of `inputs`."""

        def handle(client: ClientState, event: gr.EventData, *values: Any) -> View:
            with self._lock:
                if handler:
                    handler(client, event, *values)
                return self._render_updates(client)

        outputs = [self.tabs, self.revision, self.watcher]
        for screen in self.screens.values():
            outputs += [*screen.controls, *screen.regions, *screen.accordions]
        return gr.on(
            triggers,
            handle,
            [self.client, *inputs],
            outputs,
            api_visibility="undocumented",
            show_progress="hidden",
            show_progress_on=self.revision,  # Tracking progress on every output is slow.
            trigger_mode=mode,
            # One at a time, so that the responses arrive in order.
            concurrency_id="workbench",
            concurrency_limit=1,
        )

    def _enter_screen(self, screen: Screen, client: ClientState, _: Any) -> None:
        if client.selected_tab != screen.title:  # Otherwise the server selected the tab.
            client.screen = client.selected_tab = self.workbench.screen = screen.title
            client.error = ""

    def _handle_edit(
        self,
        control: Any,
        is_user_input: bool,
        client: ClientState,
        _: Any,
        seen_revision: int,
        value: Any,
    ) -> None:
        if edits := client.collect_edits({control: value}, seen_revision, is_user_input):
            client.error = capture_errors(self._apply_edits, edits).error

    def _handle_click(
        self, screen: Screen, client: ClientState, click: Any, seen_revision: int, *values: Any
    ) -> None:
        def run_action() -> None:
            self._apply_edits(
                client.collect_edits(dict(zip(screen.controls, values, strict=True)), seen_revision)
            )
            screen.actions[click.name](*([] if click.item is None else [str(click.item)]))

        self.workbench.screen = client.screen or screen.title
        client.error = capture_errors(run_action).error
        client.screen = self.workbench.screen

    def _handle_upload(
        self, receive_files: Callable[[list[str]], None], _: ClientState, __: Any, files: Any
    ) -> None:
        receive_files(list(map(str, files or ())))

    def _apply_edits(self, edits: dict[Any, Any]) -> None:
        for control, value in edits.items():
            self.workbench[self.control_keys[control]] = value

    def _render_updates(self, client: ClientState) -> View:
        client.screen = client.screen or self.workbench.screen
        view = self._render_view(screen := self.screens[client.screen])
        view[self.watcher] = {"value": _compute_view_hash(screen, view)}
        if client.error:
            view[screen.error_region] = {"value": macros.error(client.error)}
        changes = client.compute_updates(view, self.control_keys)
        if client.selected_tab != client.screen:
            client.selected_tab, changes[self.tabs] = client.screen, {"selected": client.screen}
        changes[self.revision] = {"value": client.revision}
        return {component: gr.update(**properties) for component, properties in changes.items()}

    def _render_view(self, screen: Screen) -> Properties:
        self.workbench.refresh()
        result = capture_errors(screen.render_view)
        # The other screens are blank, so that none shows old results when it is opened.
        regions = [region for other in self.screens.values() for region in other.regions]
        view = {region: {"value": ""} for region in regions}
        for control, key in self.control_keys.items():
            view[control] = {"value": self.workbench[key]}
        if result.error:
            view[screen.error_region] = {"value": macros.error(result.error)}
        for component, state in (result.value or {}).items():
            properties = state if isinstance(state, dict) else {"value": state}
            view[component] = view.get(component, {}) | properties
        return view


def _compute_view_hash(screen: Screen, view: Properties) -> str:
    """Return the screen's title followed by a hash of `view`."""
    values = (value for properties in view.values() for value in properties.values())
    return f"{screen.title} {hash(tuple(map(str, values)))}"

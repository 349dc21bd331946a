"""The Data screen: selects, previews and audits a data set."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from xrayfuse.app.background import BackgroundTask
from xrayfuse.app.dataset import Dataset, get_label_names, read_column_values
from xrayfuse.app.directories import hash_file_versions
from xrayfuse.app.forms import RULE_OPTIONS, SOURCE_DEFAULTS, get_changed_values
from xrayfuse.app.labels import LABELS, replace_flags_with_labels
from xrayfuse.app.screen import Button, Screen, View, build_dropdown_properties, render_result
from xrayfuse.app.templating import macros
from xrayfuse.data.options import Policy
from xrayfuse.report.formatting import format_count
from xrayfuse.report.sections import make_section
from xrayfuse.tasks.kinds import TASKS

OPTIONS_LABEL = "Choose columns, rows and classes"
AUDIT_HINT = "An audit looks for duplicates, leaks, faulty images and, with labels, shortcuts."
AUTOMATIC = "Automatic"
MATCH_CHOICES = [
    ("Let the evidence decide", ""),
    ("The same people", "true"),
    ("Other people", "false"),
]
POLICIES = [("Default", ""), *((name.capitalize(), name) for name in get_args(Policy))]
READER_CHOICES = [("Any reader", ""), ("The majority", "majority")]
# Options whose choices are read from the source.
DROPDOWN_HINTS = {
    "path_column": "The table's column of file names.",
    "label_column": "One column of labels, or a column for each finding.",
    "patient_column": "A patient's images stay in one split.",
    "positive": "Sets one label against all the others.",
    "where": "Pick values, or type a rule such as view!=LL.",
    "test_where": "The model is trained on the other rows.",
}
TEXTBOX_HINTS = {
    "classes": ("Keeps, renames and merges labels.", "covid=COVID*;normal=No finding"),
    "root": ("By default, images are looked for beside the table.", "images"),
    "pattern": ("Its named groups become columns.", "_(?P<label>[01])"),
}


class DataScreen(Screen):
    title = "Data"
    description = "Choose your X-rays: a folder or a table. An audit needs no labels."

    def build_layout(self) -> None:
        workbench = self.workbench
        self._suggestions = BackgroundTask(lambda _: self.directories.suggest_paths())
        self._columns = BackgroundTask(lambda path, _: read_column_values(self.directories, path))
        self.actions = {
            "open": workbench.open_data,
            "demo": workbench.open_demo,
            "add": lambda: workbench.data.add_source(),
            "edit": lambda index: workbench.data.edit_source(int(index)),
            "remove": lambda: workbench.data.remove_source(),
            "audit": workbench.start_audit,
            "cancel": lambda: workbench.audit.cancel(),
            "next": partial(self.open_screen, "Build", workbench.require_dataset),
        }
        self.sources = self.add_region()
        self.path = self.add_control(
            "path",
            gr.Dropdown,
            label="Folder or table",
            info="Pick one, or type its path. A folder's subfolders are its classes.",
            allow_custom_value=True,
        )
        with gr.Accordion(OPTIONS_LABEL, open=False) as self.options:
            self._add_option_controls()
        self._option_controls = self.controls.keys() - {self.path}
        self.accordions.append(self.options)
        with gr.Row():
            tasks = [(AUTOMATIC, ""), *((kind.capitalize(), kind) for kind in TASKS)]
            info = "Each image has one class, several findings, or a number."
            self.add_control("task", gr.Dropdown, tasks, info=info)
            info = "They are left out, and listed in the report."
            self.add_control("skip_unreadable", gr.Checkbox, info=info)
        self.buttons, self.summary, self.next_steps = (self.add_region() for _ in range(3))
        self.audit, self.samples = self.add_region(), self.add_region()

    def _add_option_controls(self) -> None:
        def add_option(name: str, control_type: Any, *arguments: Any, **options: Any) -> Any:
            key = f"data.{name}"
            return self.add_control(key, control_type, *arguments, min_width=280, **options)

        with gr.Row():
            self.dropdowns = {}
            for name, info in DROPDOWN_HINTS.items():
                is_list = SOURCE_DEFAULTS[f"data.{name}"] == []
                dropdown = partial(gr.Dropdown, multiselect=is_list, allow_custom_value=True)
                self.dropdowns[name] = add_option(name, dropdown, info=info)
            for name, (info, example) in TEXTBOX_HINTS.items():
                add_option(name, gr.Textbox, info=info, placeholder=example, max_lines=1)
            add_option("blank", gr.Dropdown, POLICIES, info="By default, they are negative.")
            add_option("uncertain", gr.Dropdown, POLICIES, info="By default, a -1 is ignored.")
            add_option("readers", gr.Dropdown, READER_CHOICES, info="Who has to see a finding.")
        with gr.Row():
            add_option("frontal_only", gr.Checkbox, info="Leaves out other views and body parts.")
            info = "With several sources, the model is then trained on the others."
            self.add_control("is_test", gr.Checkbox, label=LABELS["test"], info=info)
            info = "What it means when any two sources have the same id."
            self.add_control("match_patients", gr.Dropdown, MATCH_CHOICES, info=info)

    def render_view(self) -> View:
        workbench, result = self.workbench, self.workbench.dataset
        summary = render_result(result, "Reading the data…", _render_summary)
        if result.value and workbench.is_demo:
            summary += macros.hint("These are synthetic drawings, not real X-rays.")
        if not summary and workbench["path"]:
            summary = macros.hint("Press Open to read the data with these settings.")
        view: View = self._render_sources() | self._render_dropdowns()
        view[self.summary] = summary
        error = result.value.describe_training_error() if result.value else result.error
        message = replace_flags_with_labels(error)
        if any(f"“{control.label}”" in message for control in self._option_controls):
            view[self.options]["open"] = True
        return view | self._render_next_steps(result.value) if result.value else view

    def _render_sources(self) -> View:
        form = self.workbench.data
        has_multiple_sources = len(form.sources) > 1
        changed_count = len(get_changed_values(form.source, SOURCE_DEFAULTS).keys() - {"path"})
        suggestions = self._suggestions(hash_file_versions(self.directories.readable))
        suffix = f" ({format_count(changed_count, 'option')} set)" if changed_count else ""
        sources = macros.sources(form.sources, form.selected_index)
        return {
            self.sources: sources if has_multiple_sources else "",
            self.path: build_dropdown_properties(suggestions.value or (), ""),
            self.options: {"label": OPTIONS_LABEL + suffix},
            self.buttons: macros.buttons(
                Button("Open", "open", is_primary=True),
                Button("Add a source", "add"),
                has_multiple_sources and Button("Remove this source", "remove"),
                Button("Use the demo data", "demo"),
            ),
        }

    def _render_dropdowns(self) -> View:
        workbench = self.workbench
        path = workbench.data.choice.sources[workbench.data.selected_index].path
        values: dict[str, list[str]] = {}
        if path and self.directories.is_allowed(path):
            # An error here is reported when the user presses Open.
            values = self._columns(path, hash_file_versions([path])).value or {}
        # A comma or a semicolon would end the rule.
        rules = [
            f"{name}={value}" for name in values for value in values[name] if not {*",;"} & {*value}
        ]
        choices = {name: rules if name in RULE_OPTIONS else list(values) for name in DROPDOWN_HINTS}
        choices["positive"] = get_label_names(values, workbench["data.label_column"])
        empty_labels = {"path_column": AUTOMATIC, "patient_column": AUTOMATIC, "positive": "None"}
        return {
            self.dropdowns[name]: build_dropdown_properties(
                choices[name], workbench[f"data.{name}"], empty_labels.get(name, "")
            )
            for name in DROPDOWN_HINTS
        }

    def _render_next_steps(self, dataset: Dataset) -> View:
        job = self.workbench.audit
        status = job.get_status_for(dataset.version)
        if status.state == "idle":
            audit = macros.hint(AUDIT_HINT)
        elif status.state == "finished":
            audit = _render_audit_report(job.output_path)
        else:
            audit = macros.job("The audit", status) + macros.log(status.error and status.notes)
        is_running = status.state == "running"
        buttons = macros.buttons(
            not dataset.label_error and Button("Next: build a model", "next", is_primary=True),
            Button("Audit the data", "audit", bool(dataset.label_error), is_enabled=not is_running),
            is_running and Button("Cancel the audit", "cancel"),
        )
        return {self.next_steps: buttons, self.audit: audit, self.samples: _render_samples(dataset)}


def _render_summary(dataset: Dataset) -> str:
    strata_name = make_section({"task": dataset.manifest.task.kind}).strata
    return macros.dataset_summary(dataset, strata_name)


@lru_cache(maxsize=1)
def _render_samples(dataset: Dataset) -> str:
    return macros.samples(dataset.counts, dataset.samples)


@lru_cache(maxsize=1)
def _render_audit_report(directory: Path) -> str:
    html = (directory / "report.html").read_text("utf-8")
    files = sorted(directory.glob("*.*"), key=lambda file: (file.suffix != ".html", file))
    return macros.heading("Audit") + macros.downloads(files) + macros.report(html, "Audit")

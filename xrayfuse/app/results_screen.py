"""The Results screen: the table of runs, one run's report, exports and calibration."""

from functools import partial

import gradio as gr

from xrayfuse.app.background import BackgroundTask, capture_errors
from xrayfuse.app.runs import COLUMNS, SCORE_COLUMNS, SavedRun, build_sorted_rows, read_report
from xrayfuse.app.screen import Button, Screen, View, render_result
from xrayfuse.app.templating import macros
from xrayfuse.report.formatting import CARD_FILE

CALIBRATION_HINT = (
    "This makes a new run with the same features and head, whose probabilities and thresholds "
    "suit the open data. About 100 labelled images that the model has not seen are enough."
)


class ResultsScreen(Screen):
    title = "Results"
    description = "Click a row to choose a run, or a heading to sort. Scores are on unseen images."

    def build_layout(self) -> None:
        workbench = self.workbench
        self._report = BackgroundTask(lambda run: macros.report(read_report(run), "Report"))
        self.actions = {
            "choose": workbench.choose_run,
            "sort": self._sort_runs,
            "export": workbench.start_export,
            "figures": workbench.start_figures,
            "calibrate": workbench.start_calibration,
            "cancel": workbench.calibration.cancel,
            "next": partial(self.open_screen, "Predict", workbench.require_run),
        }
        self.runs, self.heading, self.buttons, self.exports = (self.add_region() for _ in range(4))
        with gr.Accordion("Calibrate for another hospital", open=False):
            self.calibration_plan = self.add_region()
            self.add_threshold_controls("calibration.", "By default, the model keeps its goal.")
            self.name = self.add_control(
                "calibration.name", gr.Textbox, label="Name of the new run", max_lines=1
            )
            self.calibration_buttons = self.add_region()
        self.calibration_status, self.report = self.add_region(), self.add_region()

    def render_view(self) -> View:
        workbench = self.workbench
        workbench.choose_first_run()
        if not workbench["run"]:
            return {self.heading: macros.heading(f"No run is in {self.directories.runs} yet")}
        rows = build_sorted_rows(workbench.list_runs(), *workbench.sort_order)
        view = {self.runs: macros.runs(rows, workbench["run"], *workbench.sort_order)}
        if not (run := (selection := capture_errors(workbench.require_run)).value):
            return view | {self.heading: macros.error(selection.error)}
        report = self._report(run)
        view[self.heading] = macros.heading(run.directory)
        if (card := run.directory / "model" / CARD_FILE).exists():
            view[self.heading] += macros.hint(f"Its model card is {card}.")
        view[self.report] = render_result(report, "Loading the report…")
        if report.error:
            return view
        return view | self._render_exports(run) | self._render_calibration(run)

    def _render_exports(self, run: SavedRun) -> View:
        workbench = self.workbench
        export_job = workbench.get_job("export", run.directory)
        export = export_job.get_status_for(run)
        figures = workbench.get_job("figures", run.directory).get_status_for(run)
        html = macros.job("The ONNX export", export)
        if export.state == "finished":
            html += macros.downloads([export_job.output_path]) + macros.log(export.notes)
        location_text = f"They are in {run.directory / 'figures'} and {run.directory / 'tables'}."
        summary_text = location_text if figures.state == "finished" else ""
        html += macros.job("The export of figures and tables", figures, summary_text)
        is_writing = figures.state == "running"
        return {
            self.buttons: macros.buttons(
                Button("Next: predict with it", "next", is_primary=True),
                Button("Export to ONNX", "export", is_enabled=export.state != "running"),
                Button("Write figures and tables", "figures", is_enabled=not is_writing),
            ),
            self.exports: html,
        }

    def _render_calibration(self, run: SavedRun) -> View:
        workbench, job = self.workbench, self.workbench.calibration
        dataset, status = workbench.dataset.value, ""
        can_start = bool(dataset and not dataset.label_error) and not job.is_running
        data = dataset.choice if dataset else "Open that hospital's images on the Data screen."
        # A running calibration is shown for every run, since it blocks further calibrations.
        if job.is_running or (
            job.inputs_key == run and job.result in (None, SavedRun.from_directory(job.output_path))
        ):
            summary_text = "Choose it in the table to see its report." if job.result else ""
            status = macros.job(job.output_path.name, job.get_status(), summary_text)
        return {
            self.calibration_plan: macros.hint(CALIBRATION_HINT)
            + macros.definitions({"Run": run.name, "Data": data}),
            self.name: {"placeholder": workbench.calibration_name},
            self.calibration_buttons: macros.buttons(
                Button("Calibrate", "calibrate", is_enabled=can_start),
                job.is_running and Button("Cancel the calibration", "cancel"),
            ),
            self.calibration_status: status,
        }

    def _sort_runs(self, column: str) -> None:
        if column in COLUMNS:
            # The first click puts the best scores first, and other columns in ascending order.
            previous, was_descending = self.workbench.sort_order
            is_descending = not was_descending if column == previous else column in SCORE_COLUMNS
            self.workbench.sort_order = column, is_descending

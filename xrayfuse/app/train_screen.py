"""The Train screen: starts a training job and shows its progress."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import gradio as gr
import pandas as pd

from xrayfuse.app.directories import hash_file_versions
from xrayfuse.app.runs import SavedRun
from xrayfuse.app.screen import Button, Screen, View, render_result
from xrayfuse.app.templating import macros
from xrayfuse.report.charts import Chart, build_learning_charts
from xrayfuse.report.sections import make_section
from xrayfuse.results.output import STAGING, UNFINISHED
from xrayfuse.results.run import Run

RESUME_ERROR = (
    "this run was interrupted with other data or another recipe, and its progress is kept. "
    "Choose those again to resume it, or give the new run another name"
)


class TrainScreen(Screen):
    title = "Train"
    description = "Training goes on if you reload or close this page, for as long as the app runs."

    def build_layout(self) -> None:
        workbench = self.workbench
        self.actions = {
            "start": workbench.start_training,
            "cancel": workbench.training.cancel,
            "next": partial(self.open_screen, "Results", self._choose_trained_run),
        }
        self.summary = self.add_region()
        self.add_control("name", gr.Textbox, label="Name of the run", max_lines=1)
        self.buttons, self.status, self.curves, self.log = (self.add_region() for _ in range(4))

    def render_view(self) -> View:
        workbench, is_running = self.workbench, self.workbench.training.is_running
        validation = workbench.recipe
        verb = "Resume" if workbench.would_resume and not is_running else "Start"
        summary = render_result(
            validation,
            "Checking the recipe…",
            lambda _: macros.definitions(workbench.training_choice.summary),
        )
        recipe, dataset = validation.value, workbench.dataset.value
        error = recipe and dataset and dataset.describe_training_error(recipe.folds)
        summary += macros.error(error) if error else ""
        can_start = bool(recipe and dataset) and not (error or is_running)
        buttons = macros.buttons(
            Button(f"{verb} training", "start", is_primary=True, is_enabled=can_start),
            is_running and Button("Cancel", "cancel"),
        )
        return self._render_latest_job() | {self.summary: summary, self.buttons: buttons}

    def _choose_trained_run(self) -> None:
        self.workbench.choose_run(self.workbench.training.output_path.name)

    def _render_latest_job(self) -> View:
        job = self.workbench.training
        status, directory, summary_text = job.get_status(), job.output_path, ""
        is_stale = job.result and job.result != SavedRun.from_directory(directory)
        if status.state == "idle" or is_stale:
            return {}  # The run has been deleted or replaced since.
        if job.result:
            summary_text, curves = _render_finished_run(job.result)
        else:
            log_directory = directory / UNFINISHED / STAGING / "logs"
            version = hash_file_versions(sorted(log_directory.glob("*/*/metrics.csv")))
            curves = _render_current_curves(log_directory, version)
        if status.state == "cancelled" and (directory / UNFINISHED).exists():
            summary_text = "To resume it, keep its name, its data and its recipe."
        if "--resume" in status.error:
            status = replace(status, error=RESUME_ERROR)
        workbench = self.workbench
        is_current = workbench.recipe.value and job.inputs_key == workbench.training_choice
        job_summary = macros.definitions({} if is_current else job.inputs_key.summary)
        next_button = job.result and Button("Next: see the results", "next", is_primary=True)
        return {
            self.status: macros.job(directory.name, status, summary_text)
            + job_summary
            + macros.buttons(next_button),
            self.curves: curves,
            self.log: macros.log(status.notes),
        }


def read_learning_curves(log_directory: Path) -> list[Chart]:
    """Read Lightning's CSV logs. A resumed network has several; one may be incomplete."""
    fits = []
    for network_directory in sorted(log_directory.glob("*")):
        with suppress(OSError, ValueError, KeyError):
            rows = pd.concat(map(pd.read_csv, sorted(network_directory.glob("*/metrics.csv"))))
            history = rows.groupby("epoch").last().to_dict("records")
            fits.append({"network": {"history": history, "best_epoch": None}})
    return build_learning_charts(fits)


@lru_cache(maxsize=1)
def _render_current_curves(log_directory: Path, version: str) -> str:
    return macros.curves(read_learning_curves(log_directory))


@lru_cache(maxsize=1)
def _render_finished_run(run: SavedRun) -> tuple[str, str]:
    """Return the verdict text and the HTML of the learning curves."""
    metrics = Run(run.directory).metrics
    text = f"{metrics['verdict']} On unseen images: {make_section(metrics).format_main_result()}."
    return text, macros.curves(build_learning_charts(metrics["fits"]))

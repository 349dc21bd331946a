"""The application state: the open data, the recipe, the jobs and the chosen run.

Every screen is rendered from this state. It is held on the server, and survives a page reload.
"""

from collections.abc import Hashable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

from xrayfuse.app.background import BackgroundTask, TaskResult
from xrayfuse.app.choices import (
    DataChoice,
    RecipeChoice,
    TrainingChoice,
    format_flags,
    format_settings,
)
from xrayfuse.app.dataset import Dataset, open_dataset, read_allowed_manifest
from xrayfuse.app.directories import Directories
from xrayfuse.app.forms import (
    ANALYSIS_DEFAULTS,
    SOURCE_DEFAULTS,
    DataForm,
    Form,
    create_recipe_form,
    format_operating_point,
    parse_recipe_form,
)
from xrayfuse.app.job import Job
from xrayfuse.app.runs import SavedRun, read_network_preprocessing
from xrayfuse.data.inputs import is_table
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.command_settings import require_applicable_to_data
from xrayfuse.model.recipe import Recipe
from xrayfuse.results.output import UNFINISHED
from xrayfuse.stages.index import require_columns

DEMO_DIRECTORY = "phantoms"


class Workbench:
    """`workbench[key]` is the value of a control.

    Attributes:
        screen: The initial screen of a new page.
        uploaded_files: The files on the Predict screen.
        selected_image: The name of the image to explain.
        sort_order: The results table's sort column, and whether the order is descending.
    """

    def __init__(self, directories: Directories) -> None:
        self.directories, self.screen = directories, "Data"
        self.data = DataForm(directories)
        self._user_recipe = create_recipe_form("default")
        self._demo_recipe = create_recipe_form("demo")
        self._run_form: Form = {"name": directories.find_unused_name(), "run": ""}
        self._run_form |= {f"calibration.{key}": "" for key in ("name", "measure")}
        self._run_form["calibration.goal"] = ANALYSIS_DEFAULTS["goal"]
        self.uploaded_files: tuple[str, ...] = ()
        self.selected_image: str | None = None
        self.sort_order = ("Finished", True)
        self._jobs: dict[Hashable, Job] = {}
        self.training, self.calibration = self.get_job("train"), self.get_job("calibrate")
        self.audit = self.get_job("audit")  # The job for the most recently opened data.
        self._opened_choice: DataChoice | None = None
        self._open_count = 0
        self._open_task = BackgroundTask(lambda choice, _: open_dataset(directories, choice))
        self._validation_task = BackgroundTask(_validate_choice)

    def __getitem__(self, key: str) -> Any:
        return self._find_form(key)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if value is None and isinstance(self[key], str | list):  # A cleared dropdown.
            value = type(self[key])()
        if value == self[key]:
            return
        match key:
            case "path":
                self.data.choose_path(value)
            case "config":
                self._recipe_form.update(create_recipe_form(value))
            case _:
                self._find_form(key)[key] = value

    def get_job(self, *key: Hashable) -> Job:
        """Return an independent job for each `key`, such as a command and a run directory."""
        log_file = self.directories.scratch / f"job-{len(self._jobs)}.log"
        return self._jobs.setdefault(key, Job(log_file))

    def refresh(self) -> None:
        """Collect the results of finished jobs, and cancel the audit of any closed data set."""
        if dataset := self.dataset.value:
            previous, self.audit = self.audit, self.get_job("audit", dataset.version)
            if previous is not self.audit:
                previous.cancel()
        for job, key in ((self.training, "name"), (self.calibration, "calibration.name")):
            if job.has_finished and not job.result:
                job.result = SavedRun.from_directory(job.output_path)
                if self[key].strip() == job.output_path.name:
                    self[key] = self.directories.find_unused_name() if job is self.training else ""

    def close(self) -> None:
        for job in self._jobs.values():
            job.cancel()

    # Data

    @property
    def is_demo(self) -> bool:
        return self.data.sources[0]["path"] == str(self.directories.runs / DEMO_DIRECTORY)

    @property
    def dataset(self) -> TaskResult[Dataset]:
        """The open data set. Empty if the controls have changed since it was opened."""
        if self._opened_choice != self.data.choice:
            return TaskResult()
        return self._open_task(self._opened_choice, self._open_count)

    def open_data(self) -> None:
        """Read the selected data. Each call reloads the files, which may have changed."""
        self._opened_choice, self._open_count = self.data.choice, self._open_count + 1

    def open_demo(self) -> None:
        # Beside the runs, so that a run's recipe still finds them after the app has ended.
        if not (phantoms := self.directories.get_run_directory(DEMO_DIRECTORY)).exists():
            write_phantoms(phantoms.with_name(f".{DEMO_DIRECTORY}")).rename(phantoms)
        self.data = DataForm(self.directories, [SOURCE_DEFAULTS | {"path": str(phantoms)}])
        self.open_data()

    def require_dataset(self) -> Dataset:
        if not (dataset := self.dataset.value):
            raise XrayfuseError("no data is open. Choose some on the Data screen, and press Open")
        return dataset

    def start_audit(self) -> None:
        dataset = self._require_readable_dataset()
        output_path = self.directories.create_served_directory()
        arguments = self._build_job_arguments(format_settings(dataset.choice.settings), output_path)
        job = self.get_job("audit", dataset.version)
        job.start(["audit", *arguments], output_path, dataset.version)

    # Training

    @property
    def training_choice(self) -> TrainingChoice:
        dataset, recipe = self.dataset.value, parse_recipe_form(self._recipe_form, self.data.study)
        for run in reversed(self._require_source_runs(recipe)):
            if not (result := read_network_preprocessing(run)).value:
                raise XrayfuseError(result.error)
            recipe = recipe.inherit_preprocessing(result.value)
        return TrainingChoice(dataset.choice if dataset else None, recipe)

    @property
    def recipe(self) -> TaskResult[Recipe]:
        """The selected recipe, validated against the open data and the current source runs."""
        try:
            choice = self.training_choice
            source_runs = self._require_source_runs(choice.recipe)
        except XrayfuseError as error:
            return TaskResult(error=str(error))
        return self._validation_task(choice, self.dataset.value, *source_runs)

    @property
    def would_resume(self) -> bool:
        with suppress(XrayfuseError):
            return (self.directories.get_run_directory(self["name"].strip()) / UNFINISHED).exists()
        return False

    def start_training(self) -> None:
        if self.training.is_running:  # Ignore the second click of a double click.
            return
        dataset, choice = self._require_readable_dataset(), self.training_choice
        if error := dataset.describe_training_error(choice.settings.get("folds")):
            raise XrayfuseError(error)
        choice.validate()
        resume_flags = ["--resume"] if self.would_resume else []
        output_path = self._get_output_directory(self["name"], may_exist=bool(resume_flags))
        arguments = self._build_job_arguments(choice.format_yaml(), output_path)
        self.training.start(["train", *arguments, *resume_flags], output_path, choice)

    # The chosen run

    def list_runs(self) -> list[SavedRun]:
        return list(map(SavedRun.from_directory, self.directories.list_finished_runs().values()))

    def choose_run(self, name: str) -> None:
        self["run"] = name

    def choose_first_run(self) -> None:
        """Select the newest run, unless one is already selected."""
        self["run"] = self["run"] or next(iter(self.directories.list_finished_runs()), "")

    def require_run(self) -> SavedRun:
        return SavedRun.from_directory(self.directories.get_finished_run(self["run"]))

    @property
    def calibration_name(self) -> str:
        text_input = self["calibration.name"].strip()
        return text_input or self.directories.find_unused_name(f"{self['run'][:80]}-calibrated")

    def start_calibration(self) -> None:
        if self.calibration.is_running:
            return
        run, data = self.require_run(), self._require_readable_dataset().choice
        if not data.has_shared_options or "test" in data.settings:
            raise XrayfuseError(
                "calibration needs sources with the same options, and none of them may be a test "
                "set. Change them on the Data screen"
            )
        output_path = self._get_output_directory(self.calibration_name)
        # The task is the model's own.
        study = {key: value for key, value in data.study.items() if key != "task"}
        goal = format_operating_point(self["calibration.measure"], self["calibration.goal"])
        options = format_flags({"out": str(output_path)} | ({"threshold": goal} if goal else {}))
        arguments = [*DataChoice(data.sources, study).build_arguments(), *options]
        self.calibration.start(["calibrate", run.absolute_path, *arguments], output_path, run)

    def start_export(self) -> None:
        run = self.require_run()
        output_path = self.directories.create_served_directory() / f"{run.name}.onnx"
        arguments = ["export", run.absolute_path, "--out", str(output_path)]
        self.get_job("export", run.directory).start(arguments, output_path, run)

    def start_figures(self) -> None:
        run = self.require_run()
        arguments = ["figures", run.absolute_path, "--overwrite"]
        self.get_job("figures", run.directory).start(arguments, run.directory, run)

    def add_uploads(self, files: list[str]) -> None:
        """Replace the uploads with `files`. If all are tables, keep the earlier images."""
        retained = filterfalse(is_table, self.uploaded_files) if all(map(is_table, files)) else ()
        self.uploaded_files, self.selected_image = (*retained, *files), None

    @property
    def _recipe_form(self) -> Form:
        """The demo has a separate recipe form, which other data does not inherit."""
        return self._demo_recipe if self.is_demo else self._user_recipe

    def _find_form(self, key: str) -> Form:
        forms = (self.data.source, self.data.study, self._recipe_form, self._run_form)
        return next(form for form in forms if key in form)

    def _require_readable_dataset(self) -> Dataset:
        dataset = self.require_dataset()
        # Validate again: the files may have changed since the data set was opened.
        read_allowed_manifest(self.directories, dataset.choice)
        return dataset

    def _require_source_runs(self, recipe: RecipeChoice) -> list[SavedRun]:
        directories = map(self.directories.require_source_run, recipe.source_run_paths)
        return list(map(SavedRun.from_directory, directories))

    def _get_output_directory(self, name: str, may_exist: bool = False) -> Path:
        if (path := self.directories.get_run_directory(name.strip())).exists() and not may_exist:
            raise XrayfuseError(f"{path} exists. Give the run another name")
        return path

    def _build_job_arguments(self, recipe_text: str, output_path: Path) -> list[str]:
        file = self.directories.create_served_directory() / "recipe.yaml"
        file.write_text(recipe_text, "utf-8")
        return format_flags({"config": str(file), "out": str(output_path)})


def _validate_choice(choice: TrainingChoice, dataset: Dataset | None, *_: SavedRun) -> Recipe:
    recipe = Recipe.from_settings(choice.settings)
    if not (recipe.features or recipe.network):
        raise XrayfuseError("the model has nothing to learn from. Choose features or a network")
    choice.validate()
    if dataset:
        require_applicable_to_data(dataset.manifest.inapplicable_options, choice.settings)
        require_columns(dataset.manifest, recipe)
        dataset.manifest.task.with_goal(recipe.threshold)
    return recipe.resolve_defaults()

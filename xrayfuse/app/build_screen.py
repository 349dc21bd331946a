"""The Build screen: edits a recipe and previews its preprocessing."""

import shlex
from functools import partial
from typing import Any

import gradio as gr

from xrayfuse import registry
from xrayfuse.app.background import BackgroundTask, capture_errors
from xrayfuse.app.choices import PARTS, RECIPE_FILE
from xrayfuse.app.dataset import Dataset
from xrayfuse.app.forms import EPOCHS
from xrayfuse.app.previews import render_previews
from xrayfuse.app.runs import read_network_preprocessing
from xrayfuse.app.screen import (
    Button,
    Screen,
    View,
    build_dropdown_properties,
    create_html,
    render_result,
)
from xrayfuse.app.templating import macros
from xrayfuse.model.recipe import NONE
from xrayfuse.networks.options import DEFAULT_EPOCHS
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.workflows.catalogue import list_parts

BACKBONES = (
    *("resnet18.a1_in1k", "resnet50.a1_in1k", "densenet121", "efficientnet_b0"),
    "vit_small_patch14_dinov2.lvd142m",
)
LUNG_MODES = [("No mask", ""), ("Lungs only", "mask"), ("Crop", "crop"), ("Hide lungs", "outside")]
NORMALIZATION_CHOICES = [("Off", ""), ("Min–max", "minmax"), ("Mean ± 3 SD", "standard")]
FILTERS = {
    "median": ("Median", "Odd size in pixels.", 1),
    "gaussian": ("Blur", "Sigma in pixels.", 0.25),
    "clahe": ("CLAHE", "Clip limit, often 2.", 0.5),
}


class BuildScreen(Screen):
    title = "Build"
    description = "Pick a recipe, and change what you like. If in doubt, change nothing."

    def build_layout(self) -> None:
        self.actions = {"next": partial(self.open_screen, "Train")}
        self._previews = BackgroundTask(self._render_preview_images)
        self.column_dropdowns: dict[str, gr.Dropdown] = {}
        self.module_choices: dict[gr.Dropdown, list[tuple[str, str]]] = {}
        with gr.Row():
            with gr.Column():
                summaries = list_parts()["recipes"].items()
                recipes = [(f"{name}: {summary}", name) for name, summary in summaries]
                recipes.sort(key=lambda choice: choice[1] != "default")
                info = "finetune also trains a copy of the backbone, and takes many times longer."
                self.add_control("config", gr.Dropdown, recipes, label="Start from", info=info)
                self._add_preprocessing_controls()
                self._add_model_controls()
                self._add_scoring_controls()
            with gr.Column():
                self.preview, self.command, self.buttons = (self.add_region() for _ in range(3))

    def render_view(self) -> View:
        workbench = self.workbench
        dataset, validation = workbench.dataset.value, workbench.recipe
        columns = dataset.manifest.other_columns.columns.drop("mask", "ignore") if dataset else ()
        view: View = {
            dropdown: build_dropdown_properties(
                columns, workbench[key], "" if dropdown.multiselect else "None"
            )
            for key, dropdown in self.column_dropdowns.items()
        }
        view[self.folds] = {"interactive": not workbench["fold_column"]}
        choice = capture_errors(lambda: workbench.training_choice).value
        view |= self._render_steps(choice.recipe.inherited if choice else None)
        view |= self._render_module_choices()
        if validation.error or not choice:
            return view | {self.error_region: macros.error(validation.error)}
        # The name differs from the Train screen's, so that the two runs do not collide.
        output_directory = self.directories.runs / self.directories.find_unused_name("cluster")
        command = choice.build_command(output_directory)
        preview = render_result(
            validation,
            "Checking the recipe…",
            lambda recipe: self._render_preview(dataset, recipe.preprocess),
        )
        return view | {
            self.preview: macros.heading("Preview") + preview,
            self.command: macros.command(shlex.join(command), choice.format_yaml(), RECIPE_FILE),
            self.buttons: macros.buttons(Button("Next: train it", "next", is_primary=True)),
        }

    def _render_module_choices(self) -> View:
        runs = [run for run in self.workbench.list_runs() if read_network_preprocessing(run).value]
        names = [f"{registry.RUN_PREFIX}{run.directory}" for run in runs]
        extra = [(f"{name}: This run's trained network", name) for name in names]
        return {menu: {"choices": fixed + extra} for menu, fixed in self.module_choices.items()}

    def _render_steps(self, inherited: PreprocessOptions | None) -> View:
        view: View = {control: {"interactive": not inherited} for control in self.steps.values()}
        if inherited:
            view[self.steps_hint] = macros.hint("It must be that of the reused run's network.")
            for name, control in self.steps.items():
                value, is_dropdown = getattr(inherited, name), isinstance(control, gr.Dropdown)
                view[control]["value"] = "" if value is None and is_dropdown else value
        return view

    def _add_preprocessing_controls(self) -> None:
        def add_step(name: str, control_type: Any, *arguments: Any, **options: Any) -> None:
            key, options["min_width"] = f"preprocess.{name}", 130
            self.steps[name] = self.add_control(key, control_type, *arguments, **options)

        self.steps: dict[str, Any] = {}
        create_html(macros.heading("Preprocessing"))
        self.steps_hint = self.add_region()
        with gr.Row():
            add_step("lungs", gr.Dropdown, LUNG_MODES)
            add_step("normalize", gr.Dropdown, NORMALIZATION_CHOICES, label="Normalise")
        with gr.Row():
            add_step("frame", gr.Checkbox, info="Unless Lungs is set.")
            add_step("trim", gr.Checkbox, info="Not with framing or Lungs.")
        with gr.Row():
            for name, (label, info, increment) in FILTERS.items():
                add_step(name, gr.Number, label=label, info=info, step=increment, placeholder="Off")

    def _add_model_controls(self) -> None:
        create_html(macros.heading("Model"))
        info = "They are fixed. Any timm name, or a finished run's network, is used frozen."
        self._add_part_dropdown("features", info, True)
        with gr.Row():
            info = "It is trained or fine-tuned, and its embedding joins the features."
            self._add_part_dropdown("network", info)
            options = {"placeholder": str(DEFAULT_EPOCHS), "scale": 0, "min_width": 120}
            self.add_control(EPOCHS, gr.Number, info="At most.", **options)
        self._add_column_dropdown("covariates", "Columns such as age that join the features.")
        self._add_part_dropdown("select", "Reduces the fused features.", True)
        self._add_part_dropdown("head", "The classifier or regressor.")

    def _add_scoring_controls(self) -> None:
        create_html(macros.heading("Scoring"))
        with gr.Row():
            info = "Without any, the test split or a fifth of the images is held out."
            self.folds = self.add_control("folds", gr.Number, info=info, placeholder="None")
            info = "Each value of this column, such as each site, is held out in turn."
            self._add_column_dropdown("fold_column", info, multiselect=False)
        with gr.Row():
            self._add_column_dropdown("by", "Each value of these columns gets its own scores.")
            self.add_control("repeats", gr.Number, info="Scores again with further seeds.")
        self.add_threshold_controls("", "For two classes, or for findings.")

    def _add_part_dropdown(self, key: str, info: str, multiselect: bool = False) -> None:
        """Add a dropdown of the registry's entries, including plug-ins."""
        entries = registry.list_entries(PARTS[key]).items()
        choices = [(f"{name}: {entry.summary}", name) for name, entry in entries]
        if accepts_backbones := PARTS[key] in registry.MODULE_KINDS:
            choices += [(f"{name}: Pretrained backbone", name) for name in BACKBONES]
        if key == "network":
            choices.insert(0, ("None", NONE))
        options = {"multiselect": multiselect, "allow_custom_value": accepts_backbones}
        dropdown = self.add_control(key, gr.Dropdown, choices, info=info, **options)
        if accepts_backbones:
            self.module_choices[dropdown] = choices

    def _add_column_dropdown(self, key: str, info: str, **options: Any) -> None:
        """Add a dropdown that accepts custom names, since DICOM headers may supply them."""
        options = {"multiselect": True, "allow_custom_value": True} | options
        self.column_dropdowns[key] = self.add_control(key, gr.Dropdown, info=info, **options)

    def _render_preview(self, dataset: Dataset | None, options: PreprocessOptions) -> str:
        if not (dataset and dataset.find_sample()):
            return macros.hint("Open some readable images to see what happens to one.")
        return render_result(self._previews(dataset, options), "Drawing the preview…")

    def _render_preview_images(self, dataset: Dataset, options: PreprocessOptions) -> str:
        path = str(self.directories.require_allowed(str(dataset.find_sample())))
        return macros.preview(path, render_previews(path, options))

"""The Predict screen: classifies uploaded images and explains the selected one."""

from functools import lru_cache, partial

import gradio as gr

from xrayfuse.app.background import BackgroundTask, capture_errors
from xrayfuse.app.predictions import Predictions, explain_image, predict_uploads
from xrayfuse.app.screen import Screen, View, build_dropdown_properties, render_result
from xrayfuse.app.templating import macros


class PredictScreen(Screen):
    title = "Predict"
    description = "Dropped images stay on this machine, and are deleted when the app ends."

    def build_layout(self) -> None:
        self._predict = BackgroundTask(partial(predict_uploads, self.directories))
        self._explain = BackgroundTask(
            lambda predictions, name: macros.explanation(explain_image(predictions, name), name)
        )
        with gr.Row():
            info = "If it has covariates, drop a table of them along with the images."
            self.run = self.add_control(
                "run", gr.Dropdown, label="Model", info=info, allow_custom_value=True
            )
            label = "Images or DICOM files"
            upload_box = gr.File(label=label, file_count="multiple", height=170, scale=2)
        self.actions = {"explain": self._select_image}
        self.uploads[upload_box] = self.workbench.add_uploads
        self.results, self.explanation = self.add_region(), self.add_region()

    def render_view(self) -> View:
        workbench = self.workbench
        workbench.choose_first_run()
        names = self.directories.list_finished_runs()
        view: View = {self.run: build_dropdown_properties(names, workbench["run"])}
        if (run := capture_errors(workbench.require_run)).error:
            return view | {self.results: macros.error(run.error)}
        result = self._predict(run.value, workbench.uploaded_files)
        pending_text = "Predicting…" if workbench.uploaded_files else "Loading the model…"
        image_name = result.value and (
            workbench.selected_image or result.value.first_predicted_name
        )
        view[self.results] = render_result(
            result, pending_text, partial(_render_predictions, image_name=image_name)
        )
        if image_name:
            explanation = self._explain(result.value, image_name)
            view[self.explanation] = render_result(explanation, f"Explaining {image_name}…")
        return view

    def _select_image(self, name: str) -> None:
        self.workbench.selected_image = name


@lru_cache(maxsize=1)
def _render_predictions(predictions: Predictions, image_name: str | None) -> str:
    return macros.predictions(predictions, image_name)

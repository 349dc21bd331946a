import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import xrayfuse
from xrayfuse.app.directories import Directories
from xrayfuse.app.job import Job
from xrayfuse.app.workbench import Workbench
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.report.charts import Drawable


@pytest.fixture(scope="package")
def workspace(tmp_path_factory, phantoms):
    """A directory with images, a table and two runs. Tests must modify only copies of it."""
    home = tmp_path_factory.mktemp("workspace")
    shutil.copytree(phantoms, home / "xrays")
    write_phantoms(home / "north", per_class=6, size=96, seed=1)
    files = sorted(file.relative_to(home) for file in home.glob("xrays/*/*.png"))
    table = {"file": files, "dx": [file.parent.name for file in files]}
    pd.DataFrame(table | {"age": range(20, 80), "ward": ["a", "b"] * 30}).to_csv(
        home / "labels.csv", index=False
    )
    fast_settings = {"features": [{"name": "hog", "size": 32}], "head": "naive-bayes"}
    clinical_settings = {"covariates": "age", "data": {"label_column": "dx", "positive": "diffuse"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Drawable, "to_svg", lambda _: "")  # Slow, and no test reads these charts.
        xrayfuse.train(
            home / "labels.csv", home / "runs/clinical", **fast_settings, **clinical_settings
        )
        xrayfuse.train(home / "xrays", home / "runs/plain", **fast_settings)
    return home


@pytest.fixture
def workbench(workspace, tmp_path, monkeypatch, cli):
    """Its jobs run in this process, to avoid subprocess startup time."""

    def start_in_process(job, arguments, output_path, inputs_key):
        job.output_path, job.inputs_key, job.result = output_path, inputs_key, None
        job.log_file.write_text(cli(*arguments).err, "utf-8")
        job._process = SimpleNamespace(poll=lambda: 0)

    monkeypatch.setattr(Job, "start", start_in_process)
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "home"))
    return Workbench(Directories([Path()], Path("runs"), tmp_path))

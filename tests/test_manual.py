"""Runs each page's commands and snippets in order, and the docstrings' examples, on phantoms.

A block whose first line names a file is saved as that file. Every command of `COMPLETE_PAGES` runs
to its end. Elsewhere, the training that other tests cover is cut short: see `run_command`.
"""

import doctest
import re
import shlex
import shutil
import sys
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from torch import nn

import xrayfuse
import xrayfuse.features
from xrayfuse.cli import COMMANDS, main
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.deployment.graph import export_graph
from xrayfuse.model.configs import load_builtin_recipes

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
TUTORIAL = "docs/tutorial.md"
COMPLETE_PAGES = ("README.md", TUTORIAL)
MODULES_WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("xrayfuse/**/*.py"))
    if ">>> " in file.read_text("utf-8")
]
BLOCK = re.compile(r"```(sh|python|yaml)\n(.*?)```", re.S)
NEEDS_DEVICES_OR_WEIGHTS = re.compile(
    r"--trainer\.devices|--config (finetune|attention|encoder\.yaml)"
)
# Stands in for the slower recipes. With `minmax`, its export takes a third of the time.
SMALL_RECIPE = {
    "preprocess": {"contrast": "minmax"},
    "features": [{"name": "lbp", "size": 64, "regions": 2}],
}
SMALL_NETWORK = {"network": {"name": "cnn", "size": 32}, "trainer": {"max_epochs": 1}}


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """The files that the manual speaks of."""
    folder = tmp_path_factory.mktemp("user")
    with chdir(folder):
        paths = sorted(write_phantoms("xrays", 8, 96).rglob("*.png"))
        write_phantoms("other-hospital", 4, 96, seed=1)
        table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
        table.assign(sex=["F", "M"] * 12, age=range(24), patient=np.arange(24) // 2).to_csv(
            "labels.csv", index=False
        )
        local = sorted(write_phantoms("local", 8, 96, seed=2).rglob("*.png"))
        findings = np.repeat(["No Finding", "Mass", "Edema|Mass"], 8)
        table = pd.DataFrame({"path": local, "label": findings, "sex": "F", "age": range(40, 64)})
        table.to_csv("findings.csv", index=False)
        write_public_sets(paths, local)
        shutil.copytree("other-hospital/clear", "unlabelled")
        scan = pydicom.Dataset()
        scan.set_pixel_data(np.asarray(Image.open(paths[0])), "MONOCHROME2", 8)
        scan.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
        scan.save_as("scan.dcm", enforce_file_format=True)
        xrayfuse.train("xrays/", "runs/first", folds=5, **SMALL_RECIPE)  # As the README's runs/a.
    return folder


def write_public_sets(images, other_images):
    """Phantoms in the layouts of Shenzhen, NIH, CheXpert and MIMIC-CXR."""

    def copy(sources, names):
        for source, name in zip(sources, names, strict=True):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, name)
        return pd.Series(names)

    numbers, is_ill = range(1, 25), np.arange(24) % 2
    names = [f"ChinaSet_AllFiles/CXR_png/CHNCXR_{n:04}_{int(n > 12)}.png" for n in numbers]
    copy(other_images, names)

    names = copy(images, [f"nih/images/{n:08}_000.png" for n in numbers]).str[-16:]
    nih = {
        "Image Index": names,
        "Finding Labels": np.where(is_ill, "Edema|Effusion", "No Finding"),
        "Patient ID": numbers,
        "Patient Age": range(40, 64),
        "Patient Gender": ["F", "F", "M"] * 8,
        "View Position": ["PA"] * 20 + ["AP"] * 4,
    }
    pd.DataFrame(nih).to_csv("nih/Data_Entry_2017.csv", index=False)
    Path("nih/test_list.txt").write_text("\n".join(names[:4]))

    splits = pd.Series(["train"] * 18 + ["valid"] * 6)
    names = [
        f"CheXpert-v1.0/{split}/patient{n:05}/study1/view1_frontal.jpg"
        for split, n in zip(splits, numbers, strict=True)
    ]
    findings = ["Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion"]
    chexpert = pd.DataFrame({"Path": copy(other_images, names), "Frontal/Lateral": "Frontal"})
    chexpert = chexpert.assign(**{"No Finding": 1.0 - is_ill}, **dict.fromkeys(findings, is_ill))
    for split, rows in chexpert.groupby(splits):
        rows.to_csv(f"CheXpert-v1.0/{split}.csv", index=False)

    copy(images, [f"mimic/files/p10/p{n}/s{n}/{n}.jpg" for n in numbers])
    ids = pd.DataFrame(dict.fromkeys(["dicom_id", "study_id", "subject_id"], numbers))
    mimic = {
        "chexpert": ids.iloc[:, 1:].join(chexpert.iloc[:, 2:]),
        "split": ids.assign(split=splits.replace("valid", "test")),
        "metadata": ids.assign(ViewPosition="PA"),
    }
    for name, table in mimic.items():
        table.to_csv(f"mimic/mimic-cxr-2.0.0-{name}.csv.gz", index=False)


@pytest.fixture(scope="module", autouse=True)
def _cache_graphs():
    """Trace each model once, which is slow. Every export still verifies and writes its file."""
    graphs = {}

    def get_graph(model):
        if model.id not in graphs:
            graphs[model.id] = export_graph(model)
        return graphs[model.id]

    with patch("xrayfuse.workflows.export.export_graph", get_graph):
        yield


@pytest.fixture
def users_folder(users_files, tmp_path, monkeypatch, no_downloads, request):
    """Enters a copy of those files. Only the tutorial has the real recipes, and draws figures."""
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "user"))
    if TUTORIAL in request.node.name:
        return
    for name in ("default", "fast", "rad-dino"):
        monkeypatch.setitem(load_builtin_recipes(), name, SMALL_RECIPE)
    monkeypatch.setattr("torchvision.models.resnet18", lambda: nn.Sequential(nn.Conv2d(3, 4, 8, 8)))
    monkeypatch.setattr("xrayfuse.report.plotting.save_chart", lambda chart, file: file.touch())


@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(PAGES[page])])
def test_a_pages_examples_run(page, monkeypatch, cli, caplog):
    monkeypatch.delitem(sys.modules, "rowfeatures", raising=False)
    monkeypatch.setattr("xrayfuse.app.server.serve", lambda *given, **named: None)
    namespace = {}
    for language, block in BLOCK.findall(PAGES[page]):
        if named := re.match(r"# (\w+\.(py|yaml))\n", block):
            Path(named[1]).write_text(block)
        elif language == "python":
            exec(block, namespace)
        else:
            for line in block.replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                if page in COMPLETE_PAGES and words[:1] == ["xrayfuse"]:
                    cli(*words[1:])
                    assert "--out" not in words or Path(words[words.index("--out") + 1]).exists()
                else:
                    run_command(words, PAGES[page], cli, monkeypatch)
    sys.modules.pop("rowfeatures", None)
    assert not [record for record in caplog.records if record.name.startswith("onnx")]


class ReadyToDecode(BaseException):
    """A job has built its parts and read its labels."""


def must_finish(options, page):
    """If it tries the page's own recipe, or another example on the page reads its results."""
    if "--out" not in options or any(option.endswith(".yaml") for option in options):
        return True
    out = re.escape(options[options.index("--out") + 1])
    code = "".join(block for _, block in BLOCK.findall(page))
    return bool(re.search(rf'(?<!--out)[ "]{out}[\s/"]', code))


def run_command(words, page, cli, monkeypatch):
    match words:
        case ["srun", *command]:
            run_command(command, page, cli, monkeypatch)
        case ["python", "train.py", *options] | ["torchrun", _, _, "train.py", *options]:
            run_command(["xrayfuse", "train", *options], page, cli, monkeypatch)
        case ["xrayfuse", "train", *options] if "finetune" in options and "run:runs/" in page:
            with patch.dict(load_builtin_recipes(), finetune=SMALL_NETWORK):
                cli(*words[1:])
        case ["xrayfuse", "train", *options] if NEEDS_DEVICES_OR_WEIGHTS.search(" ".join(options)):
            cli("train", *options, "--print_config")
        case ["xrayfuse", "train" | "compare", *options] if not must_finish(options, page):
            stop = patch("xrayfuse.stages.decode.validate_head", side_effect=ReadyToDecode)
            with stop, pytest.raises(ReadyToDecode):
                cli(*words[1:])
        case ["xrayfuse", command, run, *options] if run.startswith("xrv:"):
            # test_without_labels.py runs these with a stand-in for the download.
            with (
                patch("xrayfuse.model.saving.build_published_model", side_effect=ReadyToDecode),
                pytest.raises(ReadyToDecode),
            ):
                cli(command, run, *options)
        case ["xrayfuse", *arguments]:
            cli(*arguments)
        case ["export", setting] if setting.startswith("PYTHONPATH="):
            monkeypatch.syspath_prepend(Path(setting.partition("=")[2]).resolve())
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["python", script, *_] | ["bash", script, *_]:
            assert (ROOT / script).is_file()
        case [] | ["pip", "install", *_] | ["curl" | "unzip" | "source" | "export", *_]:
            pass  # These set up the user's machine.
        case _:
            pytest.fail(f"no test for {words}")


@pytest.mark.usefixtures("users_folder")
@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_a_modules_examples_run(module):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = doctest.testmod(import_module(module), optionflags=flags, verbose=False)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("package", [xrayfuse, xrayfuse.features], ids=["top", "features"])
def test_every_public_name_has_an_example(package):
    """Under the one heading that the website shows as code. `demo` is too slow for an example."""
    for name in set(package.__all__) - {"XrayfuseError", "demo"}:
        assert re.search(r"Examples:\s+>>> ", getattr(package, name).__doc__), name


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_no_types_or_empty_defaults(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert not re.search(r"type:|default: (null|False|%)|--\S+\+ ", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    """In the repository. `make docs` checks them in the site, with their anchors."""
    for target in re.findall(r"\]\((?!http)([^)#]+)", PAGES[page]):
        assert ((ROOT / page).parent / target).exists(), target

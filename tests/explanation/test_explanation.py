"""Phantoms contain a marker that determines their class, and the maps must peak at it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image

import xrayfuse
from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.explanation.drawing import OUTLINE, POSITIVE, draw, draw_overlay
from xrayfuse.explanation.explanation import explain_image
from xrayfuse.model.inference import list_inputs
from xrayfuse.preprocess.lungs import find_lungs
from xrayfuse.tasks.multiclass import Multiclass

SIDE = 96
TOLERANCE = 0.15  # About half of an occlusion window, as a fraction of the image.
IN_LUNG, IN_CORNER = (0.4, 0.3), (0.12, 0.86)
LOW_CONTRAST = 0.1  # Random weights cannot detect the marker at full contrast.
TEXTURE = [{"name": "lbp", "size": 64, "regions": 4}, {"name": "hog", "size": 64}]
FOREST = {"name": "random-forest", "trees": 50}


def draw_chest(rng, marker=None, contrast=0.9):
    pixels = contrast * draw_phantom("clear", SIDE, rng)
    pixels[-1, :2] = 0, 1  # Fixes the intensity range, so that the marker does not change it.
    if marker is not None:
        top, left = (round(position * SIDE) - 6 for position in marker)
        pixels[top : top + 12, left : left + 12] = np.arange(12) // 3 % 2
    return pixels


def save_image(pixels, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255).astype(np.uint8)).save(file)
    return file


def measure_peak_distance(values, position):
    """Return the distance from the peak of `values` to `position`, in relative coordinates."""
    peak = np.argwhere(values >= 0.95 * values.max()).mean(axis=0) / values.shape
    return np.hypot(*(peak - position))


@pytest.fixture(scope="module")
def train_model(tmp_path_factory):
    @cache
    def write_dataset(contrast):
        directory, rng = tmp_path_factory.mktemp("markers"), np.random.default_rng(0)
        for index, position in enumerate([IN_LUNG, IN_CORNER] * 10):
            save_image(draw_chest(rng, None, contrast), directory / "plain" / f"{index}.png")
            save_image(draw_chest(rng, position, contrast), directory / "marked" / f"{index}.png")
        return directory

    def train(contrast=0.9, **settings):
        settings["preprocess"] = {"contrast": "minmax"} | settings.get("preprocess", {})
        run = xrayfuse.train(write_dataset(contrast), tmp_path_factory.mktemp("run"), **settings)
        return xrayfuse.load(run.folder)

    return train


@pytest.fixture(scope="module")
def svm(train_model):
    return train_model(features=TEXTURE)


@pytest.fixture
def write_image(tmp_path):
    return lambda *args: save_image(
        draw_chest(np.random.default_rng(1), *args), tmp_path / "new.png"
    )


@pytest.mark.parametrize("head", ["svm", FOREST, "sklearn.svm.LinearSVC"])
def test_evidence_peaks_at_the_marker(train_model, write_image, head):
    model = train_model(features=TEXTURE, head=head)
    for position in (IN_LUNG, IN_CORNER):
        explanation = explain_image(model, write_image(position))
        assert explanation.prediction == "marked"
        assert measure_peak_distance(explanation.evidence, position) < TOLERANCE
        assert (explanation.evidence_in_lungs > explanation.area_in_lungs) == (position == IN_LUNG)
        assert explanation.grad_cams == {}


@pytest.mark.parametrize(
    ("network", "head"),
    [
        ({"name": "test_resnet", "size": 160}, "svm"),
        ({"name": "test_resnet", "size": 96, "layers": [1, 2], "grid": 2}, FOREST),
        ({"name": "test_vit", "size": 128}, "svm"),
    ],
    ids=["cnn", "stages", "vit"],
)
def test_grad_cam_finds_the_marker_through_the_head(train_model, write_image, network, head):
    model = train_model(LOW_CONTRAST, features=[network | {"weights": "random"}], head=head)
    for position in (IN_LUNG, IN_CORNER):
        explanation = explain_image(model, write_image(position, LOW_CONTRAST), grid=3)
        assert explanation.prediction == "marked"
        assert measure_peak_distance(explanation.grad_cams[network["name"]], position) < TOLERANCE


@pytest.mark.parametrize(
    "options", [{"pooling": "avgstd", "grid": 2}, {"pooling": "avg"}, {"pooling": "max"}], ids=str
)
def test_network_with_stages_runs_once_and_finds_marker(train_model, write_image, options):
    network = {"name": "test_resnet", "size": 96, "layers": [1, 2], "weights": "random"}
    model, calls = train_model(LOW_CONTRAST, features=[network | options]), []
    model.blocks[0].module.backbone.register_forward_hook(lambda *_: calls.append(1))
    for position in (IN_LUNG, IN_CORNER):
        explanation = explain_image(model, write_image(position, LOW_CONTRAST))
        assert measure_peak_distance(explanation.evidence, position) < TOLERANCE
    assert len(calls) == 2


def test_network_output_layer_is_explained(train_model, write_image):
    model = train_model(
        features="none",
        network={"name": "cnn", "size": 48, "filters": [8, 8], "global_pooling": "max"},
        head="softmax",
        training={"learning_rate": 0.02, "batch_size": 8},
        trainer={"max_epochs": 8},
    )
    assert model.predictor.fusion is None
    explanation = explain_image(model, write_image(IN_CORNER))
    assert explanation.shares == {"network": 1}
    assert measure_peak_distance(explanation.evidence, IN_CORNER) < TOLERANCE
    assert measure_peak_distance(explanation.grad_cams["network"], IN_CORNER) < TOLERANCE


def test_maps_align_with_a_large_oblong_image(svm, write_image, tmp_path):
    Image.open(write_image(IN_CORNER)).resize((1280, 640), Image.NEAREST).save(
        tmp_path / "wide.png"
    )
    explanation = explain_image(svm, tmp_path / "wide.png")
    assert explanation.evidence.shape == explanation.pixels.shape == (512, 1024)
    assert measure_peak_distance(explanation.evidence, IN_CORNER) < TOLERANCE


def test_maps_align_after_trimming(train_model, tmp_path):
    model = train_model(features=TEXTURE, preprocess={"trim": True})
    padded = np.pad(draw_chest(np.random.default_rng(1), IN_LUNG), [(0, 0), (12, 0)])
    explanation = explain_image(model, save_image(padded, tmp_path / "padded.png"))
    assert not explanation.seen[:, :12].any()
    assert measure_peak_distance(explanation.evidence[:, 12:], IN_LUNG) < TOLERANCE


@pytest.mark.parametrize("keep_aspect", [False, True])
def test_maps_align_after_framing(train_model, tmp_path, keep_aspect):
    model = train_model(features=TEXTURE, preprocess={"frame": True, "keep_aspect": keep_aspect})
    padded = np.pad(draw_chest(np.random.default_rng(1), IN_LUNG), [(0, 0), (40, 0)])
    explanation = explain_image(model, save_image(padded, tmp_path / "padded.png"))
    assert not explanation.seen[:, :40].any()
    assert measure_peak_distance(explanation.evidence[:, 40:], IN_LUNG) < TOLERANCE


@pytest.mark.parametrize("mode", ["crop", "mask", "outside"])
def test_maps_align_after_the_lungs_step(train_model, tmp_path, mode):
    model = train_model(features=TEXTURE, preprocess={"lungs": mode})
    marker = IN_CORNER if mode == "outside" else IN_LUNG
    pixels = draw_chest(np.random.default_rng(1), marker)
    lungs = find_lungs(pixels.astype(np.float32))
    # Asymmetric padding makes the crop differ from the image.
    top, left = (24, 96) if mode == "crop" else (0, 0)
    file = save_image(np.pad(pixels, [(top, 0), (left, 0)]), tmp_path / "scan.png")
    save_image(np.pad(lungs, [(top, 0), (left, 0)]), tmp_path / "masks" / "scan.png")
    list_inputs(model, file, masks=str(tmp_path / "masks"))

    explanation = explain_image(model, str(file))
    position = (np.multiply(marker, SIDE) + np.array([top, left])) / explanation.pixels.shape
    assert measure_peak_distance(explanation.evidence, position) < TOLERANCE
    assert not explanation.seen.all()
    assert not explanation.evidence[~explanation.seen].any()
    assert (explanation.lungs[top:, left:] == lungs).all()
    if mode != "crop":
        assert explanation.evidence_in_lungs == explanation.area_in_lungs == (mode == "mask")


def test_explained_class_follows_threshold(svm, write_image):
    task = Multiclass(svm.classes, positive="plain", goal="sensitivity=1")
    thresholded = replace(svm, task=task, thresholds=np.zeros(2))
    explanation = explain_image(thresholded, write_image(IN_LUNG))
    assert explanation.prediction == "plain"
    assert measure_peak_distance(-explanation.evidence, IN_LUNG) < TOLERANCE


def test_blank_image_has_no_prediction_or_evidence(svm, tmp_path):
    explanation = explain_image(svm, save_image(np.zeros((5, 700)), tmp_path / "blank.png"))
    assert explanation.unusual
    assert explanation.prediction == ""
    assert explanation.mask_warning
    assert not explanation.evidence.any()
    assert np.isnan([explanation.evidence_in_lungs, explanation.area_in_lungs]).all()
    assert OUTLINE not in {colour for _, colour in draw(explanation).getcolors(2**24)}


def test_figure_shows_lungs_and_bars_and_elides_long_text(svm, write_image):
    figure = np.asarray(draw(explain_image(svm, write_image(IN_LUNG)), "très long\n" * 40))
    assert (figure == OUTLINE).all(axis=2).sum() > 1000
    assert (figure == POSITIVE).all(axis=2).sum() > 1000
    assert (figure[:, -20:] == figure[0, 0]).all()


def test_titles_in_any_script_render_distinctly(svm, write_image):
    explanation = explain_image(svm, write_image(IN_LUNG))
    names = ["胸部.png", "肺炎.png", "흉부.png", "ปอด.png", "फेफ.png", "лёг.png", "πνε.png"]
    assert len({draw(explanation, name).tobytes() for name in names}) == len(names)


def test_overlay_colour_follows_sign():
    overlay = draw_overlay(np.full((1, 3), 0.5), np.array([[2, 0, -2]]))
    orange, grey, blue = np.asarray(overlay, int)[0]
    assert orange[0] - orange[2] > 100
    assert blue[2] - blue[0] > 100
    assert np.ptp(grey) == 0

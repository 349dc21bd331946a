import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import xrayfuse
from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.io import rendering
from xrayfuse.preprocess.framing import NO_CHEST
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor

SIDE = 200
CHEST = draw_phantom("clear", SIDE, np.random.default_rng(0)).astype(np.float32)
FRAMING = Preprocessor(PreprocessOptions(frame=True))
bars = st.tuples(st.integers(0, SIDE // 2), st.integers(0, SIDE // 2))


def find_box(pixels):
    output = FRAMING([torch.from_numpy(pixels)])
    assert not output.warnings.any()
    return output.boxes[0].numpy()


def test_box_fits_lungs():
    # The phantom's lungs span 15–85% across and 17–78% down.
    assert find_box(CHEST) / SIDE == pytest.approx([0.1, 0.11, 0.9, 0.87], abs=0.05)


@settings(max_examples=15)
@given(bars, bars)
def test_box_is_stable_under_black_padding(rows, columns):
    shifted_box = find_box(np.pad(CHEST, [rows, columns])) - [columns[0], rows[0]] * 2
    assert (abs(shifted_box - find_box(CHEST)) / SIDE <= 0.03).all()


def test_gas_in_the_stomach_does_not_move_the_box():
    chest = np.pad(CHEST, [(0, 40), (0, 0)], mode="edge")
    distances = np.hypot(*np.ogrid[-185:55, -130:70])
    with_gas = (chest * (1 - 0.5 * np.exp(-((distances / 16) ** 4)))).astype(np.float32)
    assert find_box(with_gas) == pytest.approx(find_box(chest), abs=0.02 * SIDE)


@pytest.mark.parametrize(
    "pixels",
    [CHEST[::-1], CHEST.T, np.zeros((5, 700)), np.ones((1, 1)), data.camera() / 255],
    ids=["upside down", "sideways", "blank", "one pixel", "photograph"],
)
def test_image_without_upright_chest_is_not_cropped(pixels):
    pixels = np.ascontiguousarray(pixels, np.float32)
    output = FRAMING([torch.from_numpy(pixels)])
    assert output.boxes.tolist() == [[0, 0, *pixels.shape[::-1]]]
    assert FRAMING.describe_warnings(output.warnings.numpy()).tolist() == [NO_CHEST]


def test_output_does_not_depend_on_batch(phantoms):
    paths = sorted(map(str, phantoms.rglob("*.png")))
    (batched,) = rendering.render_batches(paths, [32], FRAMING, {})
    individual = [rendering.render_one(path, [32], FRAMING).resized[32][0] for path in paths]
    np.testing.assert_array_equal(batched.resized[32], individual)


def test_keep_aspect_pads_with_black(tmp_path):
    Image.fromarray((CHEST[50:150] * 255).astype(np.uint8)).save(tmp_path / "wide.png")
    preprocessor = Preprocessor(PreprocessOptions(keep_aspect=True))
    (image,) = rendering.render_one(str(tmp_path / "wide.png"), [SIDE], preprocessor).resized[SIDE]
    assert not image[:50].any()
    assert not image[150:].any()
    expected = xrayfuse.read_image(tmp_path / "wide.png", "percentile")
    np.testing.assert_allclose(image[50:150] / 65535, expected, atol=1e-4)


def test_lungs_step_replaces_framing():
    assert not Preprocessor(PreprocessOptions(frame=True, lungs="outside")).framer

import numpy as np
from PIL import Image

from xrayfuse.app.previews import GLYPH_SIZE, create_thumbnail, render_previews
from xrayfuse.preprocess.options import PreprocessOptions


def test_previews_show_preprocessing_and_edge_orientation(tmp_path):
    stripes = np.tile(np.arange(256) // 8 % 2 * 255, (256, 1)).astype(np.uint8)
    Image.fromarray(stripes).save(path := tmp_path / "upright.png")
    previews = render_previews(str(path), PreprocessOptions(gaussian=3))
    before, after, _, hog, _ = (np.asarray(image, float) for _, image in previews)
    assert np.array_equal(before, stripes)
    assert after.std() < 0.7 * before.std()
    stroke = hog[GLYPH_SIZE : 2 * GLYPH_SIZE, GLYPH_SIZE : 2 * GLYPH_SIZE] > 128
    assert stroke.any(axis=1).sum() > 3 * stroke.any(axis=0).sum() > 0


def test_only_the_second_preview_clips_percentiles(tmp_path):
    ramp = np.tile(np.linspace(60, 160, 256), (256, 1)).astype(np.uint8)
    ramp[:4, :4], ramp[-4:, -4:] = 0, 255
    Image.fromarray(ramp).save(path := tmp_path / "ramp.png")
    (_, before), (_, after), *_ = render_previews(str(path), PreprocessOptions())
    assert np.array_equal(before, ramp)
    assert np.std(after) > 2 * np.std(before)


def test_unreadable_sample_returns_error_message(tmp_path):
    (tmp_path / "empty.png").touch()
    assert create_thumbnail(str(tmp_path / "empty.png")) == "empty file"

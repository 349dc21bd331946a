import hashlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from xrayfuse.io.images import Images
from xrayfuse.io.resizing import resize


@given(st.integers(640, 1100), st.integers(640, 700), st.integers(1, 400), st.integers(1, 300))
def test_large_image_resize_matches_pillow(old_height, old_width, height, width):
    pixels = np.random.default_rng(0).random((old_height, old_width), np.float32)
    expected = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(resize(pixels, height, width), expected, atol=2e-6)


def test_pixel_hashes_ignore_the_bit_depth(tmp_path):
    levels = np.random.default_rng(0).integers(0, 256, (700, 500), np.uint8)
    Image.fromarray(levels.astype(np.uint16) * 16 + 5).save(tmp_path / "deep.png")
    Image.fromarray(levels).save(tmp_path / "plain.png")
    images = Images([tmp_path / "deep.png", tmp_path / "plain.png"])
    assert len(set(images.metadata["pixels"])) == 1
    assert set(images.full_pixel_hashes) == {hashlib.sha256(levels.data).hexdigest()[:32]}

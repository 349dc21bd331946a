import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image

from xrayfuse.errors import UnreadableImageError
from xrayfuse.io.readers import read_image, read_scan

# Short of the full range, as most radiographs are.
GREY = np.random.default_rng(0).integers(10, 240, (40, 56), dtype=np.uint8)
EXPECTED = (GREY - GREY.min()) / np.ptp(GREY)
IMAGE = Image.fromarray(GREY)
GREY_UINT16 = GREY.astype(np.uint16)


def make_shuffled_palette_image():
    order = np.random.default_rng(1).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[GREY])
    image.putpalette(np.repeat(order, 3).tobytes())
    return image


ENCODINGS = {
    "grey.png": IMAGE,
    "grey.bmp": IMAGE,
    "grey.TIF": IMAGE,
    "grey.webp": IMAGE,
    "16-bit.png": Image.fromarray(GREY_UINT16 * 257),
    "12-in-16.png": Image.fromarray(GREY_UINT16 * 16),
    "16-bit.tiff": Image.fromarray(GREY_UINT16 * 257),
    "big-endian.tiff": Image.fromarray((GREY_UINT16 * 257).astype(">u2")),
    "float.tiff": Image.fromarray(GREY.astype(np.float32) - 100),
    "palette.png": make_shuffled_palette_image(),
    "colour.png": IMAGE.convert("RGB"),
    "alpha.png": IMAGE.convert("RGBA"),
    "grey-alpha.png": IMAGE.convert("LA"),
    "cmyk.tiff": IMAGE.convert("CMYK"),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_lossless_encodings_decode_to_same_pixels(tmp_path, name):
    ENCODINGS[name].save(tmp_path / name, lossless=True)
    pixels = read_image(tmp_path / name)
    assert pixels.dtype == np.float32
    np.testing.assert_array_equal(pixels, EXPECTED.astype(np.float32))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_exif_orientation_is_applied_regardless_of_extension(tmp_path, image_format, mode):
    exif = Image.Exif()
    exif[274] = 6
    rotated = IMAGE.convert(mode).transpose(Image.Transpose.ROTATE_90)
    rotated.save(
        tmp_path / "a.png",
        image_format,
        exif=exif,
        **({"quality": 100} if image_format == "JPEG" else {}),
    )
    np.testing.assert_allclose(read_image(tmp_path / "a.png"), EXPECTED, atol=0.02)


def test_white_is_zero_tiff_is_inverted(tmp_path):
    Image.fromarray(4095 - GREY_UINT16 * 16).save(tmp_path / "a.tiff", tiffinfo={262: 0})
    np.testing.assert_allclose(read_image(tmp_path / "a.tiff"), EXPECTED, atol=1e-6)


@pytest.mark.parametrize("thumbnail_first", [False, True])
def test_tiff_thumbnail_page_is_skipped(tmp_path, thumbnail_first):
    pages = [Image.fromarray(GREY_UINT16 * 257), IMAGE.reduce(4).convert("RGB")]
    first, second = pages[::-1] if thumbnail_first else pages
    first.save(tmp_path / "a.tiff", save_all=True, append_images=[second])
    np.testing.assert_allclose(read_image(tmp_path / "a.tiff"), EXPECTED, atol=1e-6)


def test_12_bit_colour_tiff_is_rejected_despite_marker(tmp_path):
    marked = GREY_UINT16 * 16
    marked[:4, :4] = 65535
    tifffile.imwrite(tmp_path / "a.tiff", np.dstack([marked] * 3))
    assert "save it as grey" in get_failure_cause(tmp_path / "a.tiff")


def test_transparent_pixels_become_black(tmp_path):
    alpha = np.full_like(GREY, 255)
    alpha[:5] = 0
    Image.fromarray(np.dstack([GREY, alpha])).save(tmp_path / "a.png")
    assert not read_image(tmp_path / "a.png")[:5].any()


def test_constant_image_becomes_black(tmp_path):
    Image.new("L", (8, 8), 99).save(tmp_path / "a.png")
    assert not read_image(tmp_path / "a.png").any()


def get_failure_cause(path):
    with pytest.raises(UnreadableImageError) as exc_info:
        read_scan(path)
    assert exc_info.value.path == str(path)
    assert path.name not in exc_info.value.cause
    return exc_info.value.cause


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"<html>Not found</html>", "not an image"),
        (b"P5 10000 9000 255 ", "pixels"),
        (b"P5 90000 90000 255 ", "pixels"),
    ],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_invalid_content_error_names_cause(tmp_path, content, cause):
    (tmp_path / "a.png").write_bytes(content)
    assert cause in get_failure_cause(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp", "a.tiff", "a.webp"])
def test_truncated_file_is_rejected(tmp_path, name):
    file = tmp_path / name
    IMAGE.save(file)
    file.write_bytes(file.read_bytes()[:-300])
    assert "truncated" in get_failure_cause(file)


def test_missing_multi_frame_and_nan_files_are_rejected(tmp_path):
    assert "no such file" in get_failure_cause(tmp_path / "missing.png")
    IMAGE.save(tmp_path / "stack.tiff", save_all=True, append_images=[IMAGE])
    assert "frames" in get_failure_cause(tmp_path / "stack.tiff")
    Image.fromarray(np.full((4, 4), np.nan, np.float32)).save(tmp_path / "nan.tiff")
    assert "finite" in get_failure_cause(tmp_path / "nan.tiff")


def test_read_image_is_thread_safe(tmp_path):
    for name, image in ENCODINGS.items():
        image.save(tmp_path / name, lossless=True)
    with ThreadPoolExecutor(8) as pool:
        images = list(pool.map(read_image, [tmp_path / name for name in ENCODINGS] * 4))
    assert len({pixels.tobytes() for pixels in images}) == 1


def test_png_decoding_imports_neither_torch_nor_pydicom(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    code = (
        "import sys; from xrayfuse.io.readers import read_scan; read_scan(sys.argv[1]);"
        "assert not {'torch', 'pydicom'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.png"], check=True)

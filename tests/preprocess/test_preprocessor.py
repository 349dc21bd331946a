"""The preprocessing module gives one result on the CPU, on other devices and in ONNX."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch._subclasses.fake_tensor import FakeTensorMode

from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.errors import XrayfuseError
from xrayfuse.io import decoding, rendering
from xrayfuse.io.contrast import normalize_contrast
from xrayfuse.io.images import Images
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor

SIZES = (48, 224)
LEVEL = 1 / 65535


def build_preprocessor(**options):
    return Preprocessor(PreprocessOptions(**options))


def build_images(height=150, width=170):
    """Return 12-bit phantoms (B, 1, H, W): a clean one, then one for each kind of disturbance."""
    rng = np.random.default_rng(0)
    chests = [draw_phantom("clear", max(height, width), rng)[:height, :width] for _ in range(7)]
    images = np.rint(9000 + 4095 * np.stack(chests)).astype(np.uint16)
    images[1][rng.random((height, width)) < 0.01] = 65535
    images[2, :, 60:63], images[2, 100] = 0, 65535
    images[3, 20:40, 30:70], images[3, -15:] = 65535, 0
    images[4] = images[4, ::-1]
    images[5] = 7
    images[6, :, 3], images[6, -4], images[6, 0, 1] = 65535, 0, 0
    return torch.from_numpy(images)[:, None]


def assert_outputs_match(actual, expected):
    torch.testing.assert_close(actual[2:], expected[2:])
    torch.testing.assert_close(actual[:2], expected[:2], rtol=0, atol=1.1 * LEVEL)
    for size, images in expected.resized.items():
        assert (actual.resized[size] != images).float().mean() < 0.005


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"contrast": "robust"},
        {"contrast": "minmax"},
        {"center_crop": True, "interpolation": "bicubic"},
    ],
    ids=str,
)
@pytest.mark.parametrize("frame", [True, False])
def test_device_kernels_match_cpu_kernels(options, frame, monkeypatch):
    preprocessor, images = build_preprocessor(frame=frame, **options), build_images()
    expected = preprocessor(images, SIZES)
    assert expected.warnings[[0, 4, 5]].bool().tolist() == [False, frame, frame]
    monkeypatch.setattr(torch.jit, "is_tracing", lambda: True)  # Disables the NumPy kernels.
    assert_outputs_match(preprocessor(images, SIZES), expected)


def test_bicubic_center_crop_matches_pillow():
    image = build_images()[:1]
    output = build_preprocessor(center_crop=True, interpolation="bicubic")(image, [48])
    square = Image.fromarray(normalize_contrast(image[0, 0].numpy(), "percentile")[:, 10:160])
    expected = np.clip(square.resize((48, 48), Image.Resampling.BICUBIC), 0, 1)
    np.testing.assert_allclose(output.resized[48][0, 0], expected, rtol=0, atol=LEVEL)
    with pytest.raises(XrayfuseError, match="center_crop must be false"):
        build_preprocessor(center_crop=True, keep_aspect=True)


def test_list_of_mixed_shapes_matches_single_images():
    preprocessor = build_preprocessor(frame=True)
    images = [*build_images()[:3, 0], build_images(120, 90)[1].double(), build_images()[3].float()]
    copies = [image.clone() for image in images]
    batched = preprocessor(images, SIZES)
    for index, image in enumerate(images):
        single = preprocessor(image.reshape(1, 1, *image.shape[-2:]), SIZES)
        assert torch.equal(single.resized[224][0], batched.resized[224][index])
    torch.testing.assert_close(images, copies, rtol=0, atol=0)


def test_output_does_not_depend_on_input_scale():
    preprocessor, raw = build_preprocessor(frame=True), build_images()[:4]
    expected = preprocessor(raw, [48]).resized[48]
    normalized = [torch.from_numpy(normalize_contrast(image[0].numpy(), "minmax")) for image in raw]
    for images in (raw.float() / 4 - 5000, normalized):
        assert (preprocessor(images, [48]).resized[48] - expected).abs().mean() < 1e-4


@pytest.mark.parametrize(
    "options", [{"frame": True}, {"trim": True, "keep_aspect": True, "contrast": "minmax"}], ids=str
)
def test_gradient_matches_finite_difference(options):
    preprocessor, images = build_preprocessor(**options), build_images()[:2].float()
    step = torch.zeros_like(images)
    step[..., 50:100, 30:80] = 16
    step *= (images - 11000).abs() < 1000  # The range is a constant, so leave its ends alone.
    expected = (
        preprocessor(images + step, [48]).resized[48] - preprocessor(images, [48]).resized[48]
    )
    is_stepped = expected > expected.max() / 2  # Elsewhere, only the range has an effect.
    preprocessor(images.requires_grad_(), [48]).resized[48][is_stepped].sum().backward()
    expected_sum = expected[is_stepped].sum().item()
    assert (images.grad * step).sum().item() == pytest.approx(expected_sum, rel=0.08)


def test_default_path_reads_no_value_from_the_device():
    preprocessor = build_preprocessor(frame=True).to("meta")
    for images in (
        torch.empty(2, 1, 90, 80, device="meta"),
        [torch.ones(9, 8), torch.ones(70, 60)],
    ):
        output = preprocessor(images, [32])
        assert (output.resized[32].shape, output.warnings.is_meta) == ((2, 1, 32, 32), True)
    preprocessor = build_preprocessor(frame=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert preprocessor(torch.empty(2, 1, 90, 80), [32]).thumbnails.shape == (2, 1, 64, 64)


def test_custom_masks_replace_segmenter():
    mask = torch.zeros(30, 34)
    mask[6:24, 5:14] = mask[6:24, 20:29] = 1
    preprocessor = build_preprocessor(lungs="mask")
    output = preprocessor(build_images()[:2], [48], [mask, torch.ones(5, 5)])
    warnings = preprocessor.describe_warnings(output.warnings.numpy())
    assert warnings.tolist() == ["", "the lungs cover 100% of the image"]
    assert output.resized[48][:, 0, :, 23:25].flatten(1).any(1).tolist() == [False, True]


def test_training_mode_and_pickling_leave_the_output_unchanged():
    preprocessor, images = build_preprocessor(frame=True), build_images()
    expected = preprocessor(images, [48])
    assert_outputs_match(pickle.loads(pickle.dumps(preprocessor)).train()(images, [48]), expected)


@pytest.mark.parametrize(
    "images",
    [torch.ones(8, 8), torch.ones(2, 3, 8, 8), torch.ones(1, 1, 0, 8), [], [torch.ones(3, 8, 8)]],
)
def test_invalid_shape_is_rejected(images):
    with pytest.raises(XrayfuseError, match="must have shape"):
        build_preprocessor()(images)


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("options", [{"frame": True}, {"contrast": "minmax"}], ids=str)
def test_each_file_is_decoded_once(options, phantoms, monkeypatch):
    paths = sorted(map(str, phantoms.rglob("*.png")))
    read_paths, read_scan = [], decoding.read_scan
    monkeypatch.setattr(
        decoding, "read_scan", lambda path: read_paths.append(path) or read_scan(path)
    )
    Images(paths).load_resized([32], build_preprocessor(**options))
    subset = Images(paths[:5])
    assert len(subset.metadata) == len(subset.thumbnails) == 5
    assert Counter(read_paths) == Counter(paths)


def test_cache_settings_depend_on_options_weights_and_device():
    retrained = build_preprocessor(frame=True)
    retrained.framer.layers[-1].bias += 1
    variants = [
        build_preprocessor(),
        build_preprocessor().to("meta"),
        build_preprocessor(frame=True),
    ]
    assert len({str(variant.get_cache_settings()) for variant in [*variants, retrained]}) == 4


def test_batches_are_bounded_by_pixels_and_skip_unreadable_files(tmp_path, monkeypatch):
    paths, failures = [str(tmp_path / f"{index}.png") for index in range(9)], {}
    for path in paths[1:-1]:
        Image.new("L", (10, 10)).save(path)
    monkeypatch.setattr(rendering, "cpu_count", lambda: 2)
    monkeypatch.setattr(rendering, "BATCH_PIXELS_PER_CORE", 200)
    batches = rendering.decode_batches(paths, build_preprocessor(), failures)
    assert [batch.indices for batch in batches] == [[1, 2, 3, 4], [5, 6, 7]]
    assert sorted(failures) == [0, 8]

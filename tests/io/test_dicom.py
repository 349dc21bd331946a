import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec

import gdcm
import numpy as np
import psutil
import pytest
from pydicom import Dataset, dcmread, dcmwrite, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import pack_bits

from xrayfuse.errors import NotAnImageError, UnreadableImageError
from xrayfuse.io.decoding import decode_chunk
from xrayfuse.io.files import find_images
from xrayfuse.io.images import Images, UnreadableImagesError
from xrayfuse.io.readers import read_image, read_scan
from xrayfuse.io.rendering import Preprocessing, render_one
from xrayfuse.io.worker_pool import WorkerPool

GREY = np.random.default_rng(0).integers(0, 256, (40, 56), dtype=np.uint8)
GREY_12_BIT = GREY.astype(np.uint16) * 16
EXPECTED = GREY / 255
SYNTAXES = ["RLELossless", "JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless"]


def write_dicom(path, pixels=GREY_12_BIT, photometric="MONOCHROME2", **tags):
    dataset = Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, photometric, 8 * pixels.itemsize)
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)
    return path


def compress_dicom(path, syntax):
    reader, converter, writer = (
        gdcm.ImageReader(),
        gdcm.ImageChangeTransferSyntax(),
        gdcm.ImageWriter(),
    )
    reader.SetFileName(str(path))
    assert reader.Read()
    converter.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    converter.SetInput(reader.GetImage())
    assert converter.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(converter.GetOutput())
    assert writer.Write()
    return path


def make_lut_sequence(values, bits, first=0):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [len(values), first, bits])
    table.add_new("LUTData", "OW", values.astype("<u2").tobytes())
    return [table]


ENCODINGS = {
    "8 bits": {"pixels": GREY},
    "12 bits": {"BitsStored": 12, "HighBit": 11},
    "12 bits said to be 16": {},
    "colour": {"pixels": np.dstack([GREY] * 3), "photometric": "RGB"},
    "monochrome1": {"pixels": 4095 - GREY_12_BIT, "photometric": "MONOCHROME1"},
    "inverse shape": {"pixels": 4095 - GREY_12_BIT, "PresentationLUTShape": "INVERSE"},
    "both inversions": {
        "pixels": 4095 - GREY_12_BIT,
        "photometric": "MONOCHROME1",
        "PresentationLUTShape": "INVERSE",
    },
    "signed": {"pixels": GREY_12_BIT.astype(np.int16) - 2048},
    "negative slope": {"pixels": 4095 - GREY_12_BIT, "RescaleSlope": -2, "RescaleIntercept": 100},
    "rescaled and windowed": {
        "pixels": np.where(GREY == 255, 9000, GREY_12_BIT).astype(np.uint16),
        "RescaleSlope": 0.5,
        "RescaleIntercept": -1000,
        "WindowCenter": [20.5, 0],
        "WindowWidth": [2041, 10],
    },
    **{
        f"negative slope with a {function or 'plain'} window": {
            "pixels": 4080 - GREY_12_BIT,
            "RescaleSlope": -1,
            "RescaleIntercept": 4080,
            "WindowCenter": 2040.5,
            "WindowWidth": 4200,
            "VOILUTFunction": function,
        }
        for function in ("", "LINEAR_EXACT")
    },
    "negative slope in monochrome1": {
        "photometric": "MONOCHROME1",
        "RescaleSlope": -1,
        "RescaleIntercept": None,
        "WindowCenter": -2040,
        "WindowWidth": 4200,
    },
    "zero slope": {"RescaleSlope": 0, "RescaleIntercept": 0},
    "empty rescale": {"RescaleSlope": None, "RescaleIntercept": None},
    "empty tables": {"ModalityLUTSequence": [Dataset()], "VOILUTSequence": [Dataset()]},
    "empty others": dict.fromkeys(["NumberOfFrames", "ShutterShape", "PresentationLUTShape"]),
    "half a window": {"WindowCenter": 100},
    "table from below zero": {
        "pixels": GREY_12_BIT.astype(np.int16) - 2048,
        "VOILUTSequence": make_lut_sequence(np.arange(4096), 12, first=2**16 - 2048),
    },
    "invalid window": {"WindowCenter": 0, "WindowWidth": 0},
    "empty window": {"WindowCenter": None, "WindowWidth": None},
    "window that shows nothing": {"WindowCenter": 30000, "WindowWidth": 10},
    "16-bit table": {
        "pixels": GREY.astype(np.uint16) ** 2,
        "VOILUTSequence": make_lut_sequence(np.sqrt(np.arange(65026)) * 16, 16),
    },
    "8-bit table": {"VOILUTSequence": make_lut_sequence(np.arange(4096) // 16, 8)},
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.filterwarnings("ignore:A value of .None.")
def test_encodings_decode_to_same_pixels(tmp_path, encoding):
    pixels = read_image(write_dicom(tmp_path / "IM1", **ENCODINGS[encoding]))
    assert pixels.dtype == np.float32
    np.testing.assert_allclose(pixels, EXPECTED, atol=1e-5)


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    "pixels", [GREY, GREY_12_BIT, GREY_12_BIT.astype(np.int16) - 2048], ids=["8", "16", "±"]
)
def test_lossless_compression_decodes_exactly(tmp_path, syntax, pixels):
    path = compress_dicom(write_dicom(tmp_path / "a.dcm", pixels), syntax)
    np.testing.assert_allclose(read_image(path), EXPECTED, atol=1e-6)


@pytest.mark.parametrize("syntax", [None, *SYNTAXES])
@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize(
    ("bits_stored", "high_bit", "offset", "has_noise"),
    [
        *[(12, 15, 4, False), (12, 15, 4, True), (12, 13, 2, True), (14, 15, 2, False)],
        *[(12, 15, 0, False), (14, 15, 0, False), (12, 7, 0, False), (12, 16, 0, False)],
    ],
)
def test_high_bit_selects_stored_bits(
    tmp_path, syntax, is_signed, bits_stored, high_bit, offset, has_noise
):
    values = GREY.astype(np.int16) * 15 - 2048 * is_signed
    mask = (2**bits_stored - 1) << offset
    noise = np.random.default_rng(1).integers(0, 2**16, GREY.shape) & ~mask
    cells = values.astype(int) << offset
    if has_noise:
        cells = cells & mask | noise
    path = write_dicom(tmp_path / "a.dcm", cells.astype(np.int16 if is_signed else np.uint16))
    dataset = dcmread(compress_dicom(path, syntax) if syntax else path)
    # The window clips the image unless the values have the right scale.
    window = {"WindowCenter": 1913 - 2048 * is_signed, "WindowWidth": 3826}
    dataset.update({"BitsStored": bits_stored, "HighBit": high_bit} | window)
    dataset.save_as(path)
    np.testing.assert_allclose(read_image(path), EXPECTED, atol=1e-5)


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize(
    "pixels", [GREY_12_BIT, GREY_12_BIT.astype(np.int16) - 2048], ids=["16", "±"]
)
def test_wrong_high_bit_of_12_bit_codestream_is_ignored(tmp_path, syntax, pixels):
    path = compress_dicom(
        write_dicom(tmp_path / "a.dcm", pixels, BitsStored=12, HighBit=11), syntax
    )
    dataset = dcmread(path)
    dataset.HighBit = 15
    dataset.save_as(path)
    np.testing.assert_allclose(read_image(path), EXPECTED, atol=1e-5)


def test_padding_does_not_affect_contrast(tmp_path):
    dataset = dcmread(
        write_dicom(tmp_path / "a.dcm", np.pad(GREY_12_BIT, 2, constant_values=60000))
    )
    dataset.add_new("PixelPaddingValue", "US", 60000)
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm"), np.pad(EXPECTED, 2), atol=1e-6)


def test_file_without_preamble_is_read(tmp_path):
    dataset = Dataset(dict(dcmread(write_dicom(tmp_path / "1.2.840.1", PatientID="007 ")).items()))
    dataset.save_as(tmp_path / "IM2", implicit_vr=True)
    assert [read_scan(path).patient for path in find_images([tmp_path])] == ["007", "007"]
    np.testing.assert_allclose(read_image(tmp_path / "IM2"), EXPECTED, atol=1e-6)


def test_multi_frame_oversized_and_empty_files_are_rejected(tmp_path):
    with pytest.raises(UnreadableImageError, match="multi-frame"):
        read_image(write_dicom(tmp_path / "a", np.stack([GREY] * 2)))
    with pytest.raises(UnreadableImageError, match="80,000,000 pixels"):
        read_image(write_dicom(tmp_path / "a", Rows=60000, Columns=60000))
    report = dcmread(write_dicom(tmp_path / "a"))
    del report.Rows, report.PixelData
    report.save_as(tmp_path / "a")
    with pytest.raises(UnreadableImageError, match="without an image"):
        read_image(tmp_path / "a")


@pytest.mark.parametrize("syntax", ["ExplicitVRLittleEndian", *SYNTAXES])
@pytest.mark.filterwarnings("ignore:End of file")
def test_truncated_file_is_rejected(tmp_path, syntax):
    path = compress_dicom(write_dicom(tmp_path / "a.dcm"), syntax)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("kept_bytes", [10, 1000])
def test_truncated_codestream_is_rejected(tmp_path, syntax, kept_bytes):
    dataset = dcmread(compress_dicom(write_dicom(tmp_path / "a.dcm"), syntax))
    dataset.PixelData = encapsulate([next(generate_frames(dataset.PixelData))[:kept_bytes]])
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(UnreadableImageError):
        read_image(tmp_path / "a.dcm")


def make_sequence(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


@pytest.mark.parametrize("kind", ["ModalityLUTSequence", "VOILUTSequence"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_lut_is_read_in_either_byte_order(tmp_path, kind, order, bits):
    entries = np.arange(255, -1, -1) << (bits - 8)
    words = entries.astype("u1").view("<u2") if bits == 8 else entries
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [256, 1000, bits])
    table.add_new("LUTData", "OW", words.astype(f"{order}u2").tobytes())
    stored = 1255 - GREY.astype(np.uint16)
    dataset = dcmread(write_dicom(tmp_path / "a", stored))
    setattr(dataset, kind, [table])
    dataset.PixelData = stored.astype(f"{order}u2").tobytes()
    if order == ">":
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    dcmwrite(
        tmp_path / "a", dataset, implicit_vr=False, little_endian=order == "<", force_encoding=True
    )
    np.testing.assert_allclose(read_image(tmp_path / "a"), EXPECTED, atol=1e-6)


@pytest.mark.parametrize("order", "<>")
def test_palette_is_read_in_either_byte_order(tmp_path, order):
    dataset = dcmread(write_dicom(tmp_path / "a", GREY, "PALETTE COLOR"))
    for colour in ("Red", "Green", "Blue"):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        entries = (np.arange(256) * 100).astype(f"{order}u2")
        dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", entries.tobytes())
    if order == ">":
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    dcmwrite(
        tmp_path / "a", dataset, implicit_vr=False, little_endian=order == "<", force_encoding=True
    )
    np.testing.assert_allclose(read_image(tmp_path / "a"), EXPECTED, atol=1e-6)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("ends", [(4081, 4095), (4095, 4081), (2**16 - 15, 2**16 - 1)])
def test_padding_range_becomes_black(tmp_path, photometric, ends):
    stored = np.pad(4080 - GREY_12_BIT if photometric == "MONOCHROME1" else GREY_12_BIT, 2)
    margin = np.pad(np.zeros_like(GREY, bool), 2, constant_values=True)
    stored[margin] = min(ends) + np.arange(margin.sum()) % 15
    dataset = dcmread(write_dicom(tmp_path / "a", stored.view(np.int16), photometric))
    dataset.add_new("PixelPaddingValue", "US", ends[0])
    dataset.add_new("PixelPaddingRangeLimit", "US", ends[1])
    dataset.save_as(tmp_path / "a")
    np.testing.assert_allclose(read_image(tmp_path / "a", "minmax"), np.pad(EXPECTED, 2), atol=1e-6)


ROWS, COLUMNS = np.mgrid[1:41, 1:57]
RECTANGLE = {
    "ShutterLeftVerticalEdge": 5,
    "ShutterRightVerticalEdge": 50,
    "ShutterUpperHorizontalEdge": 3,
    "ShutterLowerHorizontalEdge": 30,
}
CIRCLE = {"CenterOfCircularShutter": [20, 28], "RadiusOfCircularShutter": 18}
IN_RECTANGLE = (COLUMNS >= 5) & (COLUMNS <= 50) & (ROWS >= 3) & (ROWS <= 30)
IN_CIRCLE = np.hypot(ROWS - 20, COLUMNS - 28) <= 18
SHUTTERS = {
    "rectangle": ("RECTANGULAR", RECTANGLE, IN_RECTANGLE),
    "circle": ("CIRCULAR", CIRCLE, IN_CIRCLE),
    "circle on tall pixels": (
        "CIRCULAR",
        CIRCLE | {"PixelAspectRatio": [2, 1]},
        np.hypot(2 * (ROWS - 20), COLUMNS - 28) <= 18,
    ),
    "both": (["RECTANGULAR", "CIRCULAR"], RECTANGLE | CIRCLE, IN_RECTANGLE & IN_CIRCLE),
    "polygon": (
        "POLYGONAL",
        {"VerticesOfThePolygonalShutter": [3, 5, 3, 50, 30, 50, 30, 5]},
        IN_RECTANGLE,
    ),
    "bitmap": ("BITMAP", {"ShutterOverlayGroup": 0x6000}, IN_CIRCLE),
    "incomplete": (["CIRCULAR", "POLYGONAL", "BITMAP", "RECTANGULAR"], {}, ROWS > 0),
    "closed": ("RECTANGULAR", dict.fromkeys(RECTANGLE, 0), ROWS > 0),
}


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("name", SHUTTERS)
def test_shuttered_pixels_become_black(tmp_path, name, photometric):
    shape, tags, is_visible = SHUTTERS[name]
    stored = np.where(is_visible, GREY_12_BIT, 9000).astype(np.uint16)
    stored = 9000 - stored if photometric == "MONOCHROME1" else stored
    dataset = dcmread(write_dicom(tmp_path / "a", stored, photometric, ShutterShape=shape, **tags))
    for element, value in ((0x10, 40), (0x11, 56), (0x100, 1)):
        dataset.add_new((0x6000, element), "US", value)
    dataset.add_new((0x6000, 0x3000), "OW", pack_bits(~is_visible))
    dataset.save_as(tmp_path / "a")
    expected = (GREY - GREY[is_visible].min()) / np.ptp(GREY[is_visible]) * is_visible
    np.testing.assert_allclose(read_image(tmp_path / "a"), expected, atol=1e-6)


def test_decoder_crash_fails_one_file_in_script_without_main_guard(tmp_path):
    valid_file = compress_dicom(write_dicom(tmp_path / "valid.dcm"), "JPEGLosslessProcess14_1")
    content = bytearray(valid_file.read_bytes())
    content[content.find(b"\xff\xc3") + 4] ^= 0xFF  # The precision.
    (tmp_path / "corrupt.dcm").write_bytes(content)
    (tmp_path / "script.py").write_text(
        "from xrayfuse.io.decoding import decode_files\n"
        "first, error, last = decode_files(['valid.dcm', 'corrupt.dcm', 'valid.dcm'], 8, 1, 1)\n"
        "print((first.values == last.values).all(), error)\n"
    )
    stdout = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert stdout.startswith("True corrupt.dcm: truncated or damaged DICOM pixels (JPEG Loss")
    assert stdout.count("\n") == 1


def test_decoding_worker_runs_gdcm_itself_and_rejects_damage(tmp_path):
    valid_file = compress_dicom(write_dicom(tmp_path / "valid.dcm"), "JPEGLosslessProcess14_1")
    dataset = dcmread(valid_file)
    stream = next(generate_frames(dataset.PixelData))
    dataset.PixelData = encapsulate([stream[:500] + stream[1500:]])
    dataset.save_as(damaged_file := tmp_path / "damaged.dcm")
    with closing(WorkerPool("xrayfuse.io.decoding")) as pool:
        error, image = pool.call(decode_chunk, [str(damaged_file), str(valid_file)], None)
        assert not psutil.Process(pool.workers[0].pid).children()
    assert "damaged DICOM pixels" in error.cause
    np.testing.assert_array_equal(image.values, GREY_12_BIT)


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless"])
def test_codestream_with_missing_bytes_is_rejected(tmp_path, syntax):
    dataset = dcmread(compress_dicom(write_dicom(tmp_path / "a.dcm"), syntax))
    stream = next(generate_frames(dataset.PixelData))
    dataset.PixelData = encapsulate([stream[:500] + stream[1500:]])
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(UnreadableImageError, match="damaged"):
        read_image(tmp_path / "a.dcm")


@pytest.mark.parametrize(
    ("syntax", "advice"),
    [
        (uid.HTJ2KLossless, "pip install pylibjpeg pylibjpeg-openjpeg"),
        (uid.JPEGExtended12Bit, "pip install pylibjpeg pylibjpeg-libjpeg"),
        (uid.MPEG2MPML, "no decoder reads"),
    ],
)
@pytest.mark.skipif(find_spec("pylibjpeg") is not None, reason="the decoders are installed")
def test_unsupported_syntax_error_names_remedy(tmp_path, syntax, advice):
    dataset = dcmread(compress_dicom(write_dicom(tmp_path / "a.dcm"), "JPEG2000Lossless"))
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(UnreadableImageError, match=advice):
        read_image(tmp_path / "a.dcm")


@pytest.mark.parametrize(
    ("sop_class", "kind"),
    [
        (uid.BasicTextSRStorage, "structured report"),
        (uid.XRayRadiationDoseSRStorage, "structured report"),
        (uid.GrayscaleSoftcopyPresentationStateStorage, "presentation state"),
        (uid.EncapsulatedPDFStorage, "encapsulated document"),
        (uid.KeyObjectSelectionDocumentStorage, "key object selection"),
        (uid.MediaStorageDirectoryStorage, "directory"),
        (uid.RTPlanStorage, "object (RT Plan)"),
    ],
)
def test_non_image_object_is_named(tmp_path, sop_class, kind):
    dataset = Dataset()
    dataset.ensure_file_meta()
    dataset.file_meta.MediaStorageSOPClassUID = sop_class
    dataset.file_meta.MediaStorageSOPInstanceUID = "1.2"
    dataset.PatientID = "A"
    dataset.save_as(tmp_path / "IM1", implicit_vr=True, enforce_file_format=True)
    with pytest.raises(NotAnImageError) as exc_info:
        read_image(*find_images(tmp_path))
    assert exc_info.value.cause == f"a DICOM {kind}, not an image"


def test_truncated_files_are_not_classified_as_non_images(tmp_path):
    frames = np.stack([GREY] * 2)
    paths = [write_dicom(tmp_path / name, frames, Modality=name) for name in ("US", "CT", "DX")]
    content = write_dicom(tmp_path / "whole", Modality="CT").read_bytes()
    for length in (140, content.index(b"\x28\0\x10\0"), len(content) - 100):
        paths.append(tmp_path / str(length))
        paths[-1].write_bytes(content[:length])
    with pytest.raises(UnreadableImagesError) as exc_info:
        Images(list(map(str, paths))).decode()
    kinds = list(map(type, exc_info.value.failures.values()))
    assert kinds == [NotAnImageError] * 2 + [UnreadableImageError] * 4


def read_metadata(tmp_path, **tags):
    return render_one(str(write_dicom(tmp_path / "a", **tags)), [], Preprocessing()).metadata[0]


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ViewPosition": "LL"}, "a lateral view (LL)"),
        (
            {"ViewCodeSequence": make_sequence(CodeMeaning="left lateral")},
            "a lateral view (LATERAL)",
        ),
        (
            {"ViewCodeSequence": make_sequence(CodeValue="R-10236", CodeMeaning="seitlich")},
            "a lateral view (LATERAL)",
        ),
        ({"PatientOrientation": ["A", "F"]}, "a lateral view (by its patient orientation)"),
        ({"SeriesDescription": "W Chest Lat."}, "a lateral view (LAT)"),
        ({"Modality": "CT", "BodyPartExamined": "CHEST"}, "of modality CT"),
        ({"SOPClassUID": uid.MRImageStorage}, "of modality MR"),
        ({"BodyPartExamined": "HAND", "ViewPosition": "PA"}, "of the body part HAND"),
        (
            {"AnatomicRegionSequence": make_sequence(CodeMeaning="Knee of J Doe")},
            "of the body part KNEE",
        ),
        ({"SeriesDescription": "Pelvis AP"}, "of the body part PELVIS"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "raw detector data (FOR PROCESSING)"),
        (
            {"SOPClassUID": uid.DigitalXRayImageStorageForProcessing},
            "raw detector data (FOR PROCESSING)",
        ),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForPresentation}, ""),
        ({"PresentationIntentType": "FOR PRESENTATION"}, ""),
        ({}, ""),
        ({"Modality": "OT", "BodyPartExamined": "THORAX", "ViewPosition": ""}, ""),
        ({"Modality": "DR", "BodyPartExamined": "PORT CHEST"}, ""),
        ({"BodyPartExamined": "CHESTABDOMEN", "PatientOrientation": ["LP", "F"]}, ""),
        ({"BodyPartExamined": "ABDOMEN", "SeriesDescription": "Chest and abdomen"}, ""),
        ({"SeriesDescription": "PA AND LAT"}, ""),
        ({"SeriesDescription": "CHEST W/ LAT"}, ""),
        ({"SeriesDescription": "Chest 2 views incl. lateral"}, ""),
        ({"SeriesDescription": "AP, head of bed up"}, ""),
        ({"SeriesDescription": "Lateral", "ViewPosition": "PA"}, ""),
        ({"ViewCodeSequence": make_sequence(CodeMeaning="postero-anterior")}, ""),
    ],
    ids=lambda value: value if isinstance(value, str) else None,
)
def test_header_gives_non_frontal_reason(tmp_path, tags, reason):
    assert read_metadata(tmp_path, **tags)["not_frontal"].decode() == reason


@pytest.mark.parametrize(
    ("tags", "years"),
    [
        ({"PatientAge": "062Y"}, 62),
        ({"PatientAge": "018M"}, 1.5),
        ({"PatientAge": "", "PatientBirthDate": "19800701", "StudyDate": "20210101"}, 40.5),
        ({"PatientAge": "999Y", "PatientBirthDate": "18000101", "StudyDate": "20210101"}, np.nan),
        ({"StudyDate": "20210101"}, np.nan),
    ],
)
def test_age_is_read_from_header(tmp_path, tags, years):
    np.testing.assert_allclose(read_metadata(tmp_path, **tags)["age"], years, atol=0.01)


def test_study_sex_and_view_are_read_from_header(tmp_path):
    complete = read_metadata(tmp_path, StudyInstanceUID="1.2.3", PatientSex="F", ViewPosition="PA")
    other = read_metadata(tmp_path, StudyInstanceUID="1.2.4", PatientSex="O")
    assert (complete["sex"], complete["view"], other["sex"], other["view"]) == (
        b"F",
        b"PA",
        b"",
        b"",
    )
    assert len(complete["study"]) == 32
    assert complete["study"] != other["study"]
    assert read_metadata(tmp_path)["study"] == b""

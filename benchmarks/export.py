"""Time one image in `predict` and in the exported file, as a whole process and warm."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pydicom
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from timing import measure_best_time, print_header, print_row, run_python, run_xrayfuse

import xrayfuse
from xrayfuse.io.readers import read_scan

STANDALONE_SCRIPT = """
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"image": numpy.load(sys.argv[2])})
"""


def compare_speed(run: Path, file: Path, path: Path, work_directory: Path) -> None:
    image = read_scan(path).values.astype(np.float32)[None, None]
    np.save(work_directory / "image.npy", image)
    predict_seconds = min(run_xrayfuse("predict", run, path) for _ in range(2))
    onnx_seconds = min(
        run_python("-c", STANDALONE_SCRIPT, file, work_directory / "image.npy")[0] for _ in range(2)
    )
    print_row(f"{run.name}, a process", "predict", 1, predict_seconds, onnx_seconds)
    model, session = xrayfuse.load(run), onnxruntime.InferenceSession(file)
    predict_seconds = measure_best_time(lambda: model.predict(image), repeats=15)
    onnx_seconds = measure_best_time(lambda: session.run(None, {"image": image}), repeats=15)
    print_row(f"{run.name}, warm", "predict", 1, predict_seconds, onnx_seconds)


def decode_with_pydicom(file: Path) -> np.ndarray:
    """Follow the example in docs/how-to/deployment.md."""
    dataset = pydicom.dcmread(file)
    values = apply_voi_lut(apply_modality_lut(dataset.pixel_array, dataset), dataset)
    sign = -1 if dataset.PhotometricInterpretation == "MONOCHROME1" else 1
    return sign * values.astype(np.float32)


def compare_on_dicom(run: Path, file: Path, directory: Path) -> None:
    """Print the difference from `predict` for each file that pydicom decodes to one grey image."""
    session = onnxruntime.InferenceSession(file)
    table = xrayfuse.predict(run, directory)
    for row in table.to_dict("records"):
        image = decode_with_pydicom(row["path"])
        if image.ndim == 2:
            (actual,), (is_unusual,) = session.run(None, {"image": image[None, None]})
            expected = [value for name, value in row.items() if name.startswith("p_")]
            difference = np.abs(actual - expected).max()
            print(Path(row["path"]).name, f"{difference:.5f}", is_unusual, row["unusual"], sep="\t")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("runs", type=Path, nargs="+", help="RUN.onnx is written if it is missing")
    parser.add_argument("--dicom", type=Path, help="a directory to compare the outputs on")
    options = parser.parse_args()
    print_header()
    with tempfile.TemporaryDirectory() as work_directory:
        for run in options.runs:
            if not (file := run.with_suffix(".onnx")).exists():
                xrayfuse.export(run, file)
            compare_speed(run, file, options.image, Path(work_directory))
            if options.dicom:
                compare_on_dicom(run, file, options.dicom)


if __name__ == "__main__":
    main()

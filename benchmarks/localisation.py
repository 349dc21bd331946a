"""Measure how often an explanation's peak is in the radiologist's box, for held-out patients."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import xrayfuse
from xrayfuse.explanation.explanation import explain_targets
from xrayfuse.stats.intervals import estimate_proportion


def read_boxes(file: Path, run: Path) -> pd.DataFrame:
    """Return the boxes, with each image's `path`, `group` and `split` in the run."""
    boxes = pd.read_csv(file).iloc[:, :6].set_axis(["image", "finding", *"xywh"], axis=1)
    boxes["finding"] = boxes["finding"].replace("Infiltrate", "Infiltration")
    splits = pd.read_csv(run / "splits.csv")
    for table, column in ((boxes, "image"), (splits, "path")):
        table["stem"] = [Path(name).stem for name in table[column]]
    return boxes.merge(splits, on="stem")


def contains_point(box, x, y):
    return (box.x <= x) & (x <= box.x + box.w) & (box.y <= y) & (y <= box.y + box.h)


def find_best_fixed_point(boxes: pd.DataFrame) -> tuple[int, int]:
    """Return the pixel that the most `boxes` contain."""
    y, x = np.mgrid[: int((boxes.y + boxes.h).max()), : int((boxes.x + boxes.w).max())]
    return find_peak(sum(contains_point(box, x, y) for box in boxes.itertuples()))


def find_peak(values: np.ndarray) -> tuple[int, int]:
    y, x = np.unravel_index(values.argmax(), values.shape)
    return x, y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="trained on NIH's findings, without --folds")
    parser.add_argument("boxes", type=Path, help="image, finding, x, y, width and height in pixels")
    options = parser.parse_args()
    model, boxes = xrayfuse.load(options.run), read_boxes(options.boxes, options.run)
    test_boxes = boxes[boxes["split"] == "test"]
    fixed_points = {
        finding: find_best_fixed_point(group)
        for finding, group in boxes.drop(test_boxes.index).groupby("finding")
    }
    rows, seconds = [], []
    for box in test_boxes.itertuples():
        start_time, target = time.perf_counter(), model.classes.index(box.finding)
        (explanation,) = explain_targets(model, pd.DataFrame({"path": [box.path]}), [target])
        seconds.append(time.perf_counter() - start_time)
        maps = {"evidence": explanation.evidence, **explanation.grad_cams}
        points = {name: find_peak(values) for name, values in maps.items()}
        points["a fixed point"] = fixed_points[box.finding]
        rows.append({name: contains_point(box, *point) for name, point in points.items()})
        rows[-1]["chance"] = box.w * box.h / explanation.seen.sum()
    hits = pd.DataFrame(rows, test_boxes.index)
    print(hits.groupby(test_boxes["finding"]).mean().round(2).to_string())
    for name in hits.columns[:-1]:
        rate = estimate_proportion(hits[name].to_numpy(), test_boxes["group"].to_numpy())
        print(f"{name}: {rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%}) of {len(hits)}")
    print(f"chance: {hits['chance'].mean():.1%}; {np.median(seconds):.2f} s an explanation")


if __name__ == "__main__":
    main()

"""Cross-validate on class directories, with OpenCV, scikit-image and scikit-learn.

python -m peers.pipeline train|compare DIRECTORY OUTPUT_FILE
"""

import sys
from pathlib import Path

import cv2
import joblib
import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from peers import texture

FEATURES = {
    "lbp": lambda image: np.sqrt(texture.compute_lbp_skimage(image)),
    "hog": texture.compute_hog_opencv if texture.HAS_OPENCV_HOG else texture.compute_hog_skimage,
    "gabor": texture.compute_gabor_scipy_folded,
}
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


def extract_features(paths: list[Path], names: list[str]) -> list[np.ndarray]:
    def extract_file(path: Path) -> list[np.ndarray]:
        image = cv2.resize(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), (texture.SIZE,) * 2)
        return [np.float32(FEATURES[name](image)).ravel() for name in names]

    rows = joblib.Parallel(n_jobs=-1)(map(joblib.delayed(extract_file), paths))
    return [np.stack(block) for block in zip(*rows, strict=True)]


def main(job: str, directory: str, output_file: str) -> None:
    paths = sorted(Path(directory).glob("*/*"))
    labels = [path.parent.name for path in paths]
    svm = SVC(C=10, cache_size=1000)
    heads = [svm] if job == "train" else [svm, KNeighborsClassifier(), GaussianNB()]
    for X in extract_features(paths, ["lbp"] if job == "train" else list(FEATURES)):
        for head in heads:
            model = make_pipeline(StandardScaler(), head)
            print(cross_val_score(model, X, labels, cv=FOLDS, n_jobs=-1).mean())
    if job == "train":
        calibrated = CalibratedClassifierCV(model, cv=FOLDS, ensemble=False, n_jobs=-1)
        joblib.dump(calibrated.fit(X, labels), output_file)


if __name__ == "__main__":
    main(*sys.argv[1:])

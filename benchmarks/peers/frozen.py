"""Run timm's DINOv2-S on class directories, and for `train`, cross-validate with scikit-learn.

python -m peers.frozen train|predict DIRECTORY DEVICE float32|autocast
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from joblib import cpu_count
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def main(job: str, directory: str, device: str, precision: str) -> None:
    name = "vit_small_patch14_dinov2.lvd142m"
    model = timm.create_model(name, pretrained=True, num_classes=0, img_size=224).eval().to(device)
    images = ImageFolder(Path(directory), timm.data.create_transform(224, crop_pct=1))
    is_cuda = device == "cuda"
    loader = DataLoader(images, 32, num_workers=cpu_count() if is_cuda else 0, pin_memory=is_cuda)
    with torch.inference_mode(), torch.autocast(device, enabled=precision == "autocast"):
        outputs = [model(batch.to(device, non_blocking=True)) for batch, _ in loader]
    X = torch.cat(outputs).float().cpu().numpy()
    if job == "train":
        cross_validate(X, images.targets)


def cross_validate(X: np.ndarray, labels: list[int]) -> None:
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    head, folds = make_pipeline(StandardScaler(), SVC(C=10)), StratifiedKFold(5, shuffle=True)
    print(cross_val_score(head, X, labels, cv=folds).mean())


if __name__ == "__main__":
    main(*sys.argv[1:])

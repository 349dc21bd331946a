"""Fine-tune with Lightning, timm and albumentations, decoding in each epoch.

python -m peers.finetune SPLITS.csv EPOCHS DEVICE [BACKBONE SIZE DEPTH]

By default it trains a ResNet-18 on classes. With the name of a vision transformer, it trains that
transformer's first DEPTH blocks on findings, with layer decay, drop path and EMA. It prints the
seconds that each epoch's training takes, and each validation's times and mean AUROC.
"""

import os
import sys
import time

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import pytorch_lightning as pl
import timm
import torch
from albumentations.pytorch import ToTensorV2
from joblib import cpu_count
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MultilabelAUROC

AUGMENTATIONS = [
    A.Affine(scale=(0.9, 1.1), translate_percent=(-0.05, 0.05), rotate=(-7, 7), p=1),
    A.RandomBrightnessContrast(0.1, 0.15, p=1),
]


class XrayDataset(Dataset):
    def __init__(
        self, paths: pd.Series, labels: np.ndarray, size: int, augmentations: list
    ) -> None:
        self.rows = list(zip(paths, labels, strict=True))
        self.transform = A.Compose(
            [A.Resize(size, size, cv2.INTER_AREA), *augmentations, A.Normalize(), ToTensorV2()]
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, np.ndarray]:
        path, label = self.rows[index]
        return self.transform(image=cv2.imread(path))["image"], label


class Classifier(pl.LightningModule):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=class_count)

    def training_step(self, batch: list) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch: list) -> None:
        self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> tuple:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class FindingsTransformer(pl.LightningModule):
    def __init__(self, backbone: str, size: int, depth: int, prevalence: np.ndarray) -> None:
        super().__init__()
        self.model = timm.create_model(
            backbone,
            pretrained=True,
            num_classes=len(prevalence),
            img_size=size,
            global_pool="avg",
            fc_norm=False,  # Keeps the pretrained final norm.
            drop_path_rate=0.1,
        )
        self.model.blocks = self.model.blocks[:depth]
        self.model.get_classifier().bias.data = torch.tensor(prevalence).float().logit(1e-4)
        self.average = ModelEmaV3(self.model, decay=0.99)
        self.auroc = MultilabelAUROC(len(prevalence), average=None)

    def training_step(self, batch: list) -> torch.Tensor:
        logits = self.model(batch[0])
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, batch[1].float())

    def on_train_batch_end(self, *_: object) -> None:
        self.average.update(self.model, self.global_step)

    def validation_step(self, batch: list) -> None:
        self.auroc.update(self.average(batch[0]).float().sigmoid(), batch[1])

    def on_validation_epoch_end(self) -> None:
        aurocs = self.auroc.compute()
        self.log("val_auroc", aurocs[aurocs > 0].mean())  # A finding without a case scores 0.
        self.auroc.reset()

    def configure_optimizers(self) -> tuple:
        optimizer = create_optimizer_v2(self.model, "adamw", 5e-5, 0.05, layer_decay=0.8)
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = CosineLRScheduler(optimizer, steps, warmup_t=steps // 10)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def lr_scheduler_step(self, scheduler: CosineLRScheduler, metric: object) -> None:
        scheduler.step(self.global_step)


class AurocLogger(pl.Callback):
    def on_validation_end(self, trainer: pl.Trainer, *_: object) -> None:
        if (auroc := trainer.callback_metrics.get("val_auroc")) is not None:
            print(f"validation: {time.time()} {time.process_time()} {float(auroc)}", flush=True)


class EpochTimer(pl.Callback):
    def on_train_epoch_start(self, *_: object) -> None:
        self.start_time = time.perf_counter()

    def on_validation_start(self, *_: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        print(f"epoch: {time.perf_counter() - self.start_time}")


def main(
    splits: str, epochs: str, device: str, backbone: str = "", size: str = "224", depth: str = "12"
) -> None:
    pl.seed_everything(0, verbose=False)
    table = pd.read_csv(splits)
    paths, is_train, is_val = table["path"], table["split"] == "train", table["split"] == "val"
    module: pl.LightningModule
    if backbone:
        findings = table["label"].str.get_dummies("|").drop(columns="No Finding", errors="ignore")
        labels = findings.to_numpy()
        module = FindingsTransformer(backbone, int(size), int(depth), labels[is_train].mean(axis=0))
    else:
        labels, classes = table["label"].factorize()
        module = Classifier(len(classes))
    options = {"batch_size": 32, "num_workers": cpu_count(), "persistent_workers": True}
    options |= {"pin_memory": device == "cuda"}
    if sys.platform == "linux":  # Otherwise, each worker would import torch again.
        options["multiprocessing_context"] = "fork"
    train = DataLoader(
        XrayDataset(paths[is_train], labels[is_train], int(size), AUGMENTATIONS),
        shuffle=True,
        **options,
    )
    val = DataLoader(XrayDataset(paths[is_val], labels[is_val], int(size), []), **options)
    disabled_outputs = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar"), False
    )
    trainer = pl.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=int(epochs),
        precision="bf16-mixed" if backbone and device == "cuda" else "32-true",
        callbacks=[EpochTimer(), AurocLogger()],
        num_sanity_val_steps=0,
        enable_model_summary=False,
        **disabled_outputs,
    )
    trainer.fit(module, train, val)


if __name__ == "__main__":
    main(*sys.argv[1:])

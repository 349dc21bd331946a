import pytest

from xrayfuse.evaluation.checks import build_check, check_weights
from xrayfuse.model.recipe import Recipe
from xrayfuse.report.methods import describe_training_methods

DATA = {
    "found": 100,
    "images": 100,
    "counts": {"ill": 60, "normal": 40},
    "groups": 90,
    "patients": None,
    "exact_copies": 4,
    "near_copies": 6,
    "scoring": "hold-out",
    "folds": 1,
    "split": {"train": 68, "val": 12, "test": 20},
    "unmatched_patient_ids": 0,
    "images_without_patient": 100,
    "fold_column": None,
    "tuned_across_sites": 0,
    "sources": [{"name": "xrays", "images": 100, "is_test": False}],
    "excluded": {},
    "unlisted": 0,
    "merged_labels": {},
    "label_policies": [],
}
FIT = {
    "features": {"lbp": 3776},
    "features_used": 3776,
    "tuned": {},
    "training_images": 80,
    "holds_out_validation": False,
    "network": {"history": [{}] * 9, "best_epoch": 4, "monitor": "val_loss", "averaging": None},
}
CHECKS = {
    "patient_ids": build_check(None, "patients are not known"),
    "unusual_images": build_check(0),
    "pretrained_weights": check_weights([]),
}


def describe_methods(data=None, fits=({},), has_user_masks=False, checks=None, **settings):
    recipe = Recipe.from_settings({"features": "lbp"}, settings).resolve_defaults()
    base_fit = FIT if recipe.network else FIT | {"network": None}
    metrics = {"n": 20, "data": DATA | (data or {}), "fits": [base_fit | fit for fit in fits]}
    metrics["checks"] = CHECKS | (checks or {})
    return describe_training_methods(metrics, recipe, has_user_masks)


def test_minimal_recipe_omits_unused_steps():
    text = describe_methods()
    assert "A search of the images by pixel hash" in text
    assert "4 exact copies and 6 near-duplicates" in text
    assert "patients are not known" in text
    assert "held out in groups (20 images), leaving 80" in text
    for word in ("AdamW", "validation", "search for", "lungs", "reduced", "joined", "threshold"):
        assert word not in text


def test_cross_validation_lists_every_tuned_value():
    fits = [{"tuned": {"C": value}} for value in (1.0, 10.0, 1.0)]
    text = describe_methods({"scoring": "folds", "folds": 3}, fits)
    assert "3-fold cross-validation" in text
    assert "on inner folds of whole groups chose C = 1 or 10." in text


def test_fitted_start_is_calibrated_on_frozen_features_and_then_corrected():
    text = describe_methods(network="resnet18")
    assert "calibrated on inner folds of whole groups (using the frozen network's features)" in text
    assert "that calibration was corrected on the validation images" in text
    kept = [{"network": FIT["network"] | {"is_start_kept": True}}]
    assert "corrected" not in describe_methods(fits=kept, network="resnet18")


def test_network_without_head_omits_fusion():
    text = describe_methods(features="none", network="cnn", head="softmax", augment={"flip": True})
    assert "own output layer" in text
    assert "calibrated on the validation images" in text
    assert "12 of the training images" in text
    assert "epoch 4;" in text
    assert "mirroring" in text
    assert "standardised" not in text


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"network": "cnn", "head": "softmax"}, "head was a linear model"),
        ({"network": "cnn", "augment": {"tenfold": True}}, "ten fixed versions"),
        ({"features": "lbp,hog"}, "equal total variance"),
        ({"select": "pca"}, "reduced by principal component analysis"),
        ({"features": [{"name": "lbp", "select": "fisher"}]}, "reduced within lbp by Fisher"),
        ({"head": {"name": "bagging", "base": "knn"}}, "base k nearest neighbours"),
        ({"preprocess": {"lungs": "crop"}}, "cropped to the lungs, using masks from xrayfuse's"),
        ({"preprocess": {"lungs": "mask"}, "has_user_masks": True}, "the supplied masks"),
        ({"preprocess": {"clahe": 2, "median": 3}}, "median filter of 3 pixels and CLAHE"),
        ({"threshold": "sensitivity=0.95"}, "for sensitivity 0.95"),
        ({"data": {"excluded": {"it has no label": 7}}}, "it has no label (7)"),
        (
            {"data": {"merged_labels": {"ill": ["TB", "COVID"]}}},
            "'ill' took the labels 'TB', 'COVID'",
        ),
        ({"data": {"unmatched_patient_ids": 3}}, "(3) were taken for different patients"),
        ({"checks": {"unusual_images": build_check(2)}}, "Scores include 2 images"),
        ({"network": "resnet18", "training": {"freeze_epochs": 9}}, "frozen in every epoch"),
        ({"network": "resnet18"}, "layer-wise learning-rate decay of 0.8"),
        *(
            ({"network": "resnet18", "training": {option: value}}, phrase)
            for option, value, phrase in [
                ("warmup", 0.25, "warm-up for 25% of the steps"),
                ("frozen_blocks", 3, "the first 3 blocks stayed frozen"),
                ("drop_path", 0.2, "drop path of up to 0.2"),
                ("patch_dropout", 0.5, "patch dropout of 0.5"),
                ("lora_rank", 8, "(LoRA) of rank 8"),
                ("ema_decay", 0.99, "moving average of the weights (decay 0.99)"),
                ("label_smoothing", 0.1, "label smoothing of 0.1"),
                ("mixup", 0.4, "mixup (alpha 0.4)"),
                ("gradient_checkpointing", True, "gradient checkpointing"),
                ("compile", True, "torch.compile"),
            ]
        ),
        ({"network": "cnn", "augment": {"scanner": 0.5}}, "simulated scanners in 50%"),
        (
            {
                "network": "cnn",
                "training": {"interpolation": [0.5, 0.75]},
                "fits": [{"network": FIT["network"] | {"interpolation": 0.5}}],
            },
            "a share of 0.5 and 0.75 (chosen: 0.5)",
        ),
        ({"head": {"name": "adaboost", "base": "knn"}}, "averaged with equal weights"),
        (
            {"fits": [{"training_images": 9000}]},
            "approximated by Nyström's method on at most 2,000",
        ),
    ],
)
def test_methods_state_each_setting(settings, phrase):
    assert phrase in describe_methods(**settings)


@pytest.mark.parametrize(
    ("is_unknown", "pretraining", "phrase"),
    [
        (False, "", "No fitted step saw"),
        (True, "", "The weights of w.pt have an unknown origin."),
        (False, "NIH", "w.pt was pretrained on NIH"),
        (True, "NIH", "may have been pretrained on NIH"),
    ],
)
def test_holdout_is_claimed_only_for_weights_of_known_origin(is_unknown, pretraining, phrase):
    origin = {"name": "w.pt", "is_unknown": is_unknown, "pretraining": pretraining}
    text = describe_methods(checks={"pretrained_weights": check_weights([origin])})
    assert phrase in text
    assert ("No fitted step saw" in text) == (not is_unknown and not pretraining)


def test_monitor_and_weight_averaging_follow_training_record():
    record = FIT["network"] | {"monitor": "val_auroc", "averaging": "EMAWeightAveraging"}
    text = describe_methods(fits=[{"network": record}], network="cnn")
    assert "exponential moving average" in text
    assert "highest validation AUROC were kept" in text
    record |= {"averaging": "StochasticWeightAveraging", "best_epoch": 0}
    assert "were kept" not in describe_methods(fits=[{"network": record}], network="cnn")

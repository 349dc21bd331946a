"""Sources, the manifest, the plan of splits, augmentation and the DataModule."""

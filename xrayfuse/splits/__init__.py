"""Patients, near-duplicates, groups and folds, on plain arrays."""

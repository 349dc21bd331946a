"""Fitted steps between the features and the head, and their tuning on inner folds."""

"""Classifiers and regressors of fused features: scikit-learn estimators that build modules."""

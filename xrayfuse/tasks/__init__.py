"""The logic that depends on the kind of target: multiclass, multilabel or regression."""

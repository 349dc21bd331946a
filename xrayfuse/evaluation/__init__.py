"""Controls, subgroup scores, leakage checks, and outlier and shift detection."""

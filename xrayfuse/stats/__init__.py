"""Scores with 95% intervals, and paired tests. Groups of images are the independent units."""

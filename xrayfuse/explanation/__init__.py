"""Attributes a model's decision for one image to image regions and feature blocks."""

"""Measurements of quality on real data; README.md has their results."""

"""Boxes, grids and shardings: pure functions of shapes."""

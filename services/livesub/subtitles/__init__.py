"""Subtitle layout and file formats."""

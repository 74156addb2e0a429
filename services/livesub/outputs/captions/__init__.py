"""Closed captions for YouTube Live, Zoom and OBS."""

"""Reads a file, URL or stream as 16 kHz audio with its media timestamps."""

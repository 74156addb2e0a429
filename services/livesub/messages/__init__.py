"""Helpers for the protobuf messages."""

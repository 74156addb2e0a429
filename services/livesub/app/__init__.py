"""Wires services into a process."""

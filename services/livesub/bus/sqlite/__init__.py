"""The embedded back end: one SQLite file per session, so that deleting a session leaves none of its data."""

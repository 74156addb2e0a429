"""A session's outputs: subtitle files, HLS, and captions for external platforms."""

"""Live WebVTT for an externally packaged HLS video. See docs/hls.md."""

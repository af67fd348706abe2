"""Text in, text out. This layer owns the `jit` boundary for inference."""

"""Thread-level intrinsics."""

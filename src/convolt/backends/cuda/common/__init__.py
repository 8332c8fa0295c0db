"""What the kernel families share: PTX intrinsics, the epilogue, tile addressing, the gather kernel and NaN repair."""

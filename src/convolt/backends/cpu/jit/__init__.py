"""Kernels as Python functions that are traced to LLVM IR, compiled, and kept on disk."""

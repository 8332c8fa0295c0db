"""Benchmarks: layers, matrix products and whole models, checked and then timed beside a peer."""

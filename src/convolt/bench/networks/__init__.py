"""Whole networks beside eager PyTorch and `torch.compile`.

zoo (what) -> steps (one mode's step) -> worker (a process for each) -> survey (many workers, one clock) -> scores.
"""

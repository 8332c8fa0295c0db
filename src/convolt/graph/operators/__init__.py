"""The operators of a network, each as values and a rule for its gradient."""

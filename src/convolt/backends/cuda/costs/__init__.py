"""What the cost models share."""

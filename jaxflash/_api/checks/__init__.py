"""Checks of arguments, which the public functions and the PyTorch bridge share."""

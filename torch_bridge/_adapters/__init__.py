"""Other libraries' interfaces, in terms of the public functions."""

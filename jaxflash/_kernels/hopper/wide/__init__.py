"""The kernels for head dims above 256, and for tokens that gather their own keys. See `pieces.py`."""

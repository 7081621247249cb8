"""The dense and packed forward: `kernel.py` loads and stores, and `mainloop.py` computes."""

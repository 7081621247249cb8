"""What every generation of Mosaic GPU kernels shares. Nothing here imports a kernel set."""

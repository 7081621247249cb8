"""From a checked call to its kernels: autograd, custom ops and the two transports."""

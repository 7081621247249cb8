"""A checked call under `jit`, `grad`, `vmap` and sharding, down to the primitive that picks its kernels."""

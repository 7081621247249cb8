"""Compiles kernels to machine code, for a launcher other than XLA. Nothing here opens a GPU.

| Module | Job |
|---|---|
| `recording` | runs host code without data, to learn its launches |
| `kernel` | parts a launch into a `Kernel`, which serves all sizes, and its arguments |
| `mosaic_abi`, `compiler`, `executable`, `host_function` | turn a `Kernel` into a `Binary` |
| `binary` | a cubin, and how to launch it |
| `workers`, `worker` | compile in other processes, which neither hold the GIL nor share JAX's settings |
| `keys`, `disk_cache` | keep binaries from one process to the next |
| `trial` | a small kernel that uses all of this |
"""

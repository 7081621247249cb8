"""The transport for Hopper GPUs: it launches jaxflash's kernels on PyTorch's stream and memory, without XLA.

| Module | Job |
|---|---|
| `calls`, `broadcast_operands` | the entry points, which copy what a kernel cannot use as it is |
| `launch_plan` | runs the launches of a step, which it has worked out once for each set of layouts |
| `host_code`, `layouts`, `recording` | work those out, by running jaxflash's host code without data |
| `kernel_cache`, `mosaic_abi`, `loading` | compile each kernel once, for all sizes and strides |
| `trial` | tries all of this on a GPU, before its first call |
"""

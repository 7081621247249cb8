"""The transport for GPUs: it launches jaxflash's kernels on PyTorch's stream and memory, without XLA.

| Module | Job |
|---|---|
| `calls` | the entry points |
| `operands`, `broadcast_operands` | copy what a kernel cannot use as it is |
| `selection`, `selection_lists` | those of selection attention, with its steps and its lists |
| `shortcuts` | spare a call at a new length most of that |
| `launch_plan` | runs the launches of a step, or while its kernels compile those of its general ones |
| `host_code`, `steps`, `layouts` | work the launches out, by running jaxflash's host code without data |
| `kernel_cache`, `loading` | get each kernel from `jaxflash._aot`, and load it |
"""

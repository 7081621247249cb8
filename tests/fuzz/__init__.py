"""Hundreds of random calls for each compiled configuration. Direct launch compiles nothing for a new shape.

| Module | Job |
|---|---|
| `configurations` | what is compiled in: layout, dtype, heads and the set of options |
| `cases` | what a seed draws: lengths, strides, the options' values and a pattern of scores |
| `oracle` | plain attention in PyTorch, which unlike `jaxflash.reference` compiles for no shape |
"""

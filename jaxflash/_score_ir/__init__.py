"""Users' mask and score functions, as graphs of scalar operations that any kernel can inline.

| Module | Job |
|---|---|
| `graph.py` | the nodes, and how to evaluate them |
| `from_jaxpr.py`, `indexing.py`, `rewrites.py` | from a JAX function to a graph and its arrays |
| `tables.py` | arrays that such a function reads, whose sizes are not compiled in |
| `recursion.py` | walks along chains of any length |
| `derivatives.py` | a graph's derivative, as another graph |
| `on_tiles.py` | a graph inside a kernel |
| `intervals.py` | which blocks a mask leaves empty, and which full |
"""

"""Users' mask and score functions, as graphs of scalar operations that any kernel can inline.

| Module | Job |
|---|---|
| `graph.py` | the nodes, and how to evaluate them |
| `tracing.py`, `indexing.py`, `rewrites.py` | from a JAX function to a graph and the arrays that it reads |
| `recursion.py` | walks along chains of any length |
| `extents.py` | how far the arrays of ready-made masks reach |
| `derivatives.py` | a graph's derivative, as another graph |
| `on_tiles.py` | a graph inside a kernel |
| `bounds.py` | which blocks a mask leaves empty, and which full |
"""

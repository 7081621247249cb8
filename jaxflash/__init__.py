"""Flash attention for JAX, written in Pallas."""

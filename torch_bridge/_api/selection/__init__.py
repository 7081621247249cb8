"""Selection attention on tensors. It always goes through DLPack."""

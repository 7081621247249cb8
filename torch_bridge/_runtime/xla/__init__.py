"""The transport for any device: XLA programs that get their tensors through DLPack."""

"""The public functions. Each checks its arguments, builds a `Call`, and runs it."""

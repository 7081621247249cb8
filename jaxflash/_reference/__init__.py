"""The oracles: attention by its definition, with the whole score matrix in memory."""

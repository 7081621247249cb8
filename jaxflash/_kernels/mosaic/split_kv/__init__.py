"""Tiles of packed GQA groups: their schedulers for split-KV and for token selection, and the combine kernel."""

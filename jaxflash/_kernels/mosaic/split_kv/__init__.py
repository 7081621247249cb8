"""Tiles of packed GQA groups: their schedulers for split-KV and token selection, and the combine kernel."""

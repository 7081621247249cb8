"""The split-KV forward, for paged caches and for any call with few queries and many keys."""

"""The bottom layer: files, caches, processes and resources. It imports nothing from the six folders."""

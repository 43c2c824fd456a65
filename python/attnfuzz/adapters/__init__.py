"""Bundled kernels from other libraries. Each is a decorated function with an entry in index.json."""

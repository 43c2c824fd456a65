"""The parts of scripts/gpu-check. They need nothing but the standard library."""

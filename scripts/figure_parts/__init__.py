"""The parts of scripts/figures. They need nothing but the standard library."""

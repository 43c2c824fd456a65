"""Finding out by a few calls what a signature leaves open."""

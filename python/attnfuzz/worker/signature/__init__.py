"""Reading a function's signature: what its parameters mean, and what to pass for each."""

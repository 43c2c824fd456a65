"""Loading a kernel, and answering the harness's requests with it."""

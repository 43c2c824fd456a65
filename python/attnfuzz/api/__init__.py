"""The functions that tests and notebooks call. Each runs the native program, which does all the judging."""

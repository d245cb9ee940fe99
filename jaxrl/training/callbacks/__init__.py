"""Code that is called as a run goes on: the user's, and the built-in progress bar, profiler and report."""

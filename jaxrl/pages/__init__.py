"""The HTML pages. Each is one file, with no script, that fetches nothing."""

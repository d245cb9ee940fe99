"""Completions of several turns: the model calls tools, reads their results, and goes on."""

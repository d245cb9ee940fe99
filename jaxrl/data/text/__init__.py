"""Text and conversations to token ids, within the length limits."""

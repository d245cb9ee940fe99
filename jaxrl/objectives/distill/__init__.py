"""Distillation: a student learns a teacher's next-token distributions."""

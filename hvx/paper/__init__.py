"""Stages 1 and 2 of Niebles, Han and Fei-Fei: clustering and templates."""

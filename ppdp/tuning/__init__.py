"""Searches among settings within one budget."""

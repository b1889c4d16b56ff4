"""Joins the privacy mechanism to the parallel backend."""

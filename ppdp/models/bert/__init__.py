"""BERT, as a classifier."""

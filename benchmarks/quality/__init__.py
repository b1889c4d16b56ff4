"""What privacy costs in quality on real data, beside Opacus. docs/results.md gives the results."""

"""Speed and memory of ppdp and its peers. docs/benchmarks.md gives the method and the figures."""

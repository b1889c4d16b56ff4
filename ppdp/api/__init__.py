"""What Python users call, as `ppdp.train` and the like. The commands only parse, call these and print."""

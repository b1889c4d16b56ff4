"""The mechanism: plan, accounting, keys, sampling, rules, clipping and noise. See README.md here."""

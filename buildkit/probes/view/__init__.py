"""Put on PYTHONPATH by `try`, so that each Python of a command imports the draft."""

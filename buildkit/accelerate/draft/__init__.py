"""The shortcuts that only a draft may take. A build imports none of this."""

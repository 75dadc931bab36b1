"""The click commands. A module of one command has its name, and calls it `command`; see `GROUPED` in `app.py`."""

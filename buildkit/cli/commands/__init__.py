"""One module per command, each with a click `command`; the module's name is the command's."""

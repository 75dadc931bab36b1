"""The service's environment: the install transaction, the backups and the pin."""

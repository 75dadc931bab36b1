"""setuptools, with torch's and Cython's extensions: the commands that setup.py would run, as a Ninja file."""

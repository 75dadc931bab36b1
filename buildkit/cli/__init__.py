"""The command line: the only code that prints or exits."""

import atexit
import gc


def main() -> None:
    from buildkit.cli import shortcut

    # Python would go through every object once more on its way out.
    atexit.register(gc.freeze)
    if not shortcut.answers():
        from buildkit.cli.app import run

        run()

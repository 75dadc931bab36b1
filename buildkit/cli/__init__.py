"""The command line: the only code that prints or exits."""

import atexit
import gc


def main() -> None:
    # A rebuild keeps tens of thousands of small objects. The collector would go through them again and
    # again, and once more on the way out.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from buildkit.cli import shortcut

    if not shortcut.answers():
        from buildkit.cli.app import run

        run()

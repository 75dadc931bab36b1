"""The command line: the only code that prints or exits."""


def main() -> None:
    from buildkit.cli import shortcut

    if not shortcut.answers():
        from buildkit.cli.app import run

        run()

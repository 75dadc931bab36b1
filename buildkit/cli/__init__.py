"""The command line: the only code that prints or exits."""


def main() -> None:
    from buildkit.cli.app import run

    run()

"""Starts the `ckptscope` command."""

import gc


def main() -> None:
    """Run the command line, and end the process."""
    # Imports and a manifest are up to millions of objects that all stay alive: collecting is waste.
    gc.set_threshold(1_000_000, 100, 100)
    from ckptscope.cli.main import run_as_process

    run_as_process()


if __name__ == "__main__":
    main()

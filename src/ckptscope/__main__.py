"""The `ckptscope` command."""

import gc


def main() -> None:
    # Imports and a manifest are up to millions of objects that all stay alive: collecting is waste.
    gc.set_threshold(1_000_000, 100, 100)
    from ckptscope.cli.main import run_as_process

    run_as_process()


if __name__ == "__main__":
    main()

"""Runs the `clipcore` command as `python -m clipcore`."""

from clipcore._cli._main import main

if __name__ == "__main__":
    raise SystemExit(main())

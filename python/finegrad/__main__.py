"""`python -m finegrad` is the `finegrad` command."""

from finegrad._track.command import main

if __name__ == "__main__":
    main()

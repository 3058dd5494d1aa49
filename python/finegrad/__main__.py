"""`python -m finegrad` is the `finegrad` command."""

from finegrad._command import main

if __name__ == "__main__":
    main()

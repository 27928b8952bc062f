"""`python -m sandbox` is the `sandbox` command."""

from sandbox._cli import main

if __name__ == "__main__":
    main()

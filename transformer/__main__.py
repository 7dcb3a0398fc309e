"""`python -m transformer` is the `transformer` command."""

from transformer.cli import main

if __name__ == "__main__":
    main()

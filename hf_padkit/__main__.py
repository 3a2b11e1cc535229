"""`python -m hf_padkit` is the `padkit` command."""

from hf_padkit.cli.main import main

if __name__ == "__main__":
    main()

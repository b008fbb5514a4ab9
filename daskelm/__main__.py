"""``python -m daskelm``."""

from daskelm._cli.main import main

if __name__ == "__main__":
    main(prog_name="daskelm")

"""`python -m jaxlogreg`."""

from jaxlogreg._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())

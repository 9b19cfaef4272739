"""`python -m jaxlogreg`."""

from jaxlogreg._cli.main import launch

if __name__ == "__main__":
    raise SystemExit(launch())

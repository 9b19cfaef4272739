"""The command line."""

from pathlib import Path

from jaxlogreg._cli.main import main

ANES = str(Path(__file__).parents[1] / "examples" / "anes96.csv")


def test_fit_prints_the_coefficients_by_name(capsys):
    assert main(["fit", ANES, "--target", "vote"]) == 0
    assert "PID 1.026373" in " ".join(capsys.readouterr().out.split())

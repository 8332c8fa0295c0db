"""Runs the command line in this process."""

from typer.testing import CliRunner

from convolt.cli import app


def convolt_says(*words, status=0):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output

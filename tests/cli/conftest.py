import json
import sys

import pytest
from typer.testing import CliRunner

from stretto.cli import app

MODELS = "tests.cli.models"
PAIR_SHAPES = ["-s", "x=batch,4", "-s", "ids = batch=1..4@2, 1..6"]


def stretto_(*words, status=0):
    """Run the command, which must never show a traceback."""
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status and "Traceback" not in result.output, result.output
    return result


def as_json(*words, status=0):
    return json.loads(stretto_(*words, "--json", status=status).stdout, parse_constant=pytest.fail)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    file = tmp_path_factory.mktemp("pair") / "pair.stretto"
    stretto_("compile", f"{MODELS}:pair", "-o", file, *PAIR_SHAPES)
    return file


@pytest.fixture(scope="session")
def split(tmp_path_factory):
    """The same model, with an op in PyTorch between two engines."""
    file = tmp_path_factory.mktemp("split") / "split.stretto"
    stretto_("compile", f"{MODELS}:pair", "-o", file, *PAIR_SHAPES, "--in-pytorch", "aten.softmax")
    return file

import json
import shlex

import pytest

from zshard.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. It returns the JSON, or else all that was printed."""
    monkeypatch.chdir(tmp_path)

    def command(line, code=0, place=None):
        options = (place and place.options) or {}
        flags = [f"--storage-option={key}={value}" for key, value in options.items()]
        returned = main([*shlex.split(line), *flags])
        out, err = capsys.readouterr()
        assert returned == code, out + err
        assert (out + err).replace("\n", "").isprintable()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    return command

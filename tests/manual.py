"""Reads the code blocks of the manual, and runs them as a reader would."""

import os
import re
import sys
from code import InteractiveConsole
from pathlib import Path
from unittest import mock

from tests import services
from tests.support import ROOT

RECIPES = ROOT / "docs/recipes.md"
BLOCK = re.compile(r"(?ms)^```(\w*)( template)?\n(.*?)^```$")


def runnable(text):
    found = BLOCK.findall(text)
    return [(language, code) for language, template, code in found if language and not template]


def run_shell(code):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-ec", f"{code}\nwait"]
    with services.running(command, "shell.log", env=environment) as shell:
        assert shell.wait(300) == 0, Path("shell.log").read_text()


class Prompt(InteractiveConsole):
    def run(self, language, code):
        if language == "python":
            for line in [*code.splitlines(), ""]:  # as when it is pasted at a prompt
                self.push(line)
        elif language == "sh":
            run_shell(code)
        else:
            Path(code.split()[1]).write_text(code)

    def runcode(self, code):
        with mock.patch("sys.displayhook", repr):  # the usual one leaves each value in builtins._
            super().runcode(code)

    def showtraceback(self, *_, **__):
        raise

    showsyntaxerror = showtraceback

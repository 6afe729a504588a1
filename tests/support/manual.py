"""Run a page's examples in the current folder, and print the page with their real output.

    python manual.py PAGE SHOWN=REAL...

`sh` and `python` blocks need only succeed. In `console` and `pycon` blocks, what follows each `$`
or `>>>` line is replaced by what it prints; a command must fail exactly if an error is shown, or
its comment says so.
Each SHOWN, such as a bucket's name, stands for REAL.
cocoshard's commands run in this process, since starting one takes longer than its work.
"""

import doctest
import io
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import datasets

from cocoshard.cli.main import program

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Reader:
    def __init__(self, stand_ins):
        self._stand_ins, self._names = stand_ins, {}

    def follow(self, block):
        language, text = block.groups()
        if language == "sh":
            for line in text.splitlines():
                self._run(self._shell, line)
        elif language == "python":
            self._run(lambda code: exec(code, {}), text)
        elif language == "console":
            steps, text = re.split(r"(?m)^\$ ", text)[1:], ""
            for line, _, shown in (step.partition("\n") for step in steps):
                fails = line.endswith("# This fails.") or bool(re.search("(?m)^Error: ", shown))
                shell = partial(self._shell, fails=fails)
                text += f"$ {line}\n{self._run(shell, line)}"
        elif language == "pycon":
            lines = [example.source for example in doctest.DocTestParser().get_examples(text)]
            text = "".join(f">>> {line}{self._run(self._prompt, line)}" for line in lines)
        else:
            raise ValueError(f"A block of {language!r} cannot be run:\n{text}")
        return f"```{language}\n{text}```"

    def _run(self, how, code):
        for shown, real in self._stand_ins:
            code = code.replace(shown, real)
        printed = io.StringIO()
        try:
            with redirect_stdout(printed), redirect_stderr(printed):
                how(code)
        except BaseException as error:
            raise RuntimeError(f"{code}\n{printed.getvalue()}") from error
        text = printed.getvalue()
        for shown, real in self._stand_ins:
            text = text.replace(real, shown)
        return text

    def _prompt(self, line):
        exec(compile(line, "<stdin>", "single"), self._names)

    def _shell(self, line, fails=False):
        if not line.startswith("cocoshard "):
            print(_sh(line), end="")
            return
        # The shell still decides what the words are.
        _, *words = _sh(rf"printf '%s\n' {line}").splitlines()
        assert bool(program.main(words, "cocoshard", standalone_mode=False)) == fails


def _sh(line):
    return subprocess.run(["sh", "-ec", line], stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    # Otherwise 3.6 asks another host for the viewer's copy.
    datasets.config.USE_PARQUET_EXPORT = False
    page, *pairs = sys.argv[1:]
    reader = Reader([pair.split("=", 1) for pair in pairs])
    sys.stdout.write(BLOCK.sub(reader.follow, Path(page).read_text()))

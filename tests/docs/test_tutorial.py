"""The tutorial's own text, followed from top to bottom against a real `keylane dev`.

A `console` block has commands after `$ `, each followed by all of its output. There `…` stands for
any part of a line or, alone, for any lines. Any other block names a file in its first line, and
is that file or a `diff` to it.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from support.nodes import Node, environ
from support.waiting import wait_until

from keylane.project.sources import read_snapshot

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
# These only look, so they are repeated until the runs have got that far.
LOOKS = re.compile(r"cat |grep |keylane (runs (list|show|logs)|effects list)")
DUMP_VARIABLES = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))"


def matches(shown, printed):
    """Columns are as wide as the ids in them, so the amount of space does not count."""

    def lines(text):
        return [" ".join(line.split()) + "\n" for line in text.splitlines()]

    pattern = "".join(
        r"(?:.*\n)*" if line == "…\n" else ".+".join(map(re.escape, line.split("…")))
        for line in lines(shown)
    )
    return re.fullmatch(pattern, "".join(lines(printed)))


class Follower:
    """Two terminals and an editor."""

    def __init__(self, folder):
        self.scratch = folder
        self.dev = None
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.variables = environ({"PATH": path, "PWD": folder, "PYTEST_ADDOPTS": None})

    def close(self):
        if self.dev:
            self.dev.kill()
            print(self.dev.log)

    @property
    def folder(self):
        return Path(self.variables["PWD"])

    def follow(self, language, block):
        if language == "console":
            before, *commands = re.split(r"^\$ ", block, flags=re.MULTILINE)
            assert not before, block
            if self.dev and "$ keylane" in block:
                live = f"Deployment {read_snapshot(self.folder).deployment} is live."
                wait_until(lambda: live in self.dev.log, what=repr(live))
            for each in commands:
                command, shown = each.split("\n", 1)
                (self.start if command == "keylane dev" else self.check)(command, shown)
        else:
            self.edit(language, block)

    def edit(self, language, block):
        heading, *lines = block.splitlines(keepends=True)
        assert heading.startswith("# "), block
        file = self.folder / heading[2:].strip()
        if language == "diff":
            old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
            assert file.read_text().count(old) == 1, block
            block = file.read_text().replace(old, new)
        file.write_text(block)

    def start(self, command, shown):
        self.dev = dev = Node(
            ["-c", f"exec {command}"],
            command=["bash"],
            directory=self.folder,
            variables=self.variables | {"KEYLANE_HTTP_ADDRESS": "127.0.0.1:0"},
            log_path=self.scratch / "dev.log",
        )
        wait_until(lambda: "Ready." in dev.log or not dev.running, what="dev", timeout=180)
        assert matches(shown, dev.log), dev.log

    def check(self, command, shown):
        def is_as_shown():
            done = self.run(command)
            print(f"$ {command}\n{done.stdout}", end="")
            return done.returncode == 0 and matches(shown, done.stdout)

        if LOOKS.match(command):
            wait_until(is_as_shown, what=f"`{command}` to print:\n{shown}", timeout=30)
        else:
            assert is_as_shown(), f"`{command}` should succeed, and print:\n{shown}"

    def run(self, command):
        """In a shell that has the folder and the variables that the last one left."""
        saved = self.scratch / "variables.json"
        script = f'set -a\n{command}\nstatus=$?\n"$0" -I -c "$1" "$2"\nexit $status'
        done = subprocess.run(
            ["bash", "-c", script, sys.executable, DUMP_VARIABLES, saved],
            cwd=self.folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        self.variables = json.loads(saved.read_text())
        return done


def test_the_tutorial_does_what_it_shows(tmp_path):
    text = PAGE.read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    assert 2 * len(blocks) == text.count("```")

    with closing(Follower(tmp_path)) as follower:
        for language, block in blocks:
            follower.follow(language, block)
        assert follower.dev.running and "Logging error" not in follower.dev.log

"""The program at a prompt: completion, colour, the version, and slips of the finger."""

import os
import pty
import re
import shutil
import subprocess

import pytest
from conftest import ROOT


def complete(cli, line):
    return cli("completion", "--line", f"attnfuzz {line}").stdout.split()


def test_candidates(cli):
    assert complete(cli, "rep") == ["repro", "replay", "report"]
    assert {"fuzz", "completion"} <= set(complete(cli, ""))
    assert complete(cli, "--db x.db fuzz --ju") == ["--junit"]
    assert complete(cli, "fuzz --first -k cpu.f") == ["cpu.flash"]
    assert complete(cli, "replay -k cpu.flash s") == ["sdpa", "serving", "sparse"]
    assert complete(cli, "export sdpa --format c") == ["cann"]
    assert complete(cli, "judge --allow low-s") == ["low-scores", "low-sums"]
    assert complete(cli, "fuzz --db ") == complete(cli, "judge ") == complete(cli, "repro ") == []
    assert not cli.db.exists()
    (finding,) = cli.fuzz("zoo.lone_key_dropped", "--first", "--db", "x.db", code=1)["findings"]
    assert complete(cli, "repro --db x.db ") == [finding["id"]]
    assert "bash, zsh or fish" in cli.error("completion", "tcsh")


def in_terminal(cli, command, typed="", **variables):
    """What a program shows on a terminal."""
    ours, theirs = pty.openpty()
    path = f"{cli.program.parent}:{cli.env['PATH']}"
    environment = {**cli.env, "TERM": "xterm", "NO_COLOR": "", "HOME": str(cli.folder), "PATH": path, **variables}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(
        ["timeout", "--foreground", "-sKILL", "60", *command], cwd=cli.folder, env=environment, **streams
    ):
        os.close(theirs)
        os.write(ours, typed.encode())
        shown = b""
        with open(ours, "rb", buffering=0) as terminal:
            while True:
                try:
                    shown += terminal.read(4096)
                except OSError:  # How a terminal says that the program has ended.
                    break
    return shown.decode()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_real_shell_completes(cli, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed; scripts/test --all installs it where it has apt and root")
    if shell == "fish":
        script = "attnfuzz completion fish | source; complete -C 'attnfuzz fuzz -k cpu.fl'"
        assert "cpu.flash" in in_terminal(cli, ["fish", "--no-config", "-c", script])
        return
    cli.write("some file.txt", "")
    set_up = f'eval "$(attnfuzz completion {shell})"; alias attnfuzz="echo got"'
    cli.write(".bashrc", set_up)
    cli.write(".zshrc", f"autoload -U compinit; compinit -u; setopt completealiases; {set_up}")
    typed = "attnfuzz fu\t-k cpu.fl\t--known so\t\nexit\n"
    assert "got fuzz -k cpu.flash --known some file.txt" in in_terminal(cli, [shell, "-i"], typed)


def test_colour_needs_a_terminal_and_no_objection(cli):
    command = ["repro", '{"kv_len":65,"head_dim":8}', "-k", "zoo.lone_key_dropped", "--markdown", "out.md"]
    colour = re.compile("\033\\[[0-9]+m")
    assert "\033[31mFAIL" in in_terminal(cli, ["attnfuzz", *command])
    assert "[31m" not in (cli.folder / "out.md").read_text()
    assert "[31m" not in in_terminal(cli, ["attnfuzz", *command, "--json"])
    for variables in ({"NO_COLOR": "1"}, {"TERM": "dumb"}):
        assert not colour.search(in_terminal(cli, ["attnfuzz", *command], **variables))
    assert not colour.search(cli(*command, code=1).stdout)


def test_the_program_and_the_package_have_one_version(cli):
    version = re.search(r'^version = "(.*?)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert cli("--version").stdout == f"attnfuzz {version}\n"


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [("fzuz", "fuzz"), ("fuzz --tiem 1", "--time"), ("fuzz -k torch.flsh", "torch.flash"), ("cases spda", "sdpa")],
)
def test_did_you_mean(cli, arguments, meant):
    assert f"did you mean '{meant}'?" in cli.error(*arguments.split())

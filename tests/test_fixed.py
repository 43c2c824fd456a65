"""When a finding is fixed, and which runs are of one kernel."""

import pytest
from conftest import Cli, numpy_kernel

KERNEL = "mine.py:attend"
SMALL = ["--only", "dtype=f32 batch=1 q_heads=1 q_len<=4 kv_len<=80 head_dim<=8"]
WRONG = "out *= 2 if keys > 20 else 1"
CASES = '{"kv_len":30,"head_dim":4}'


def search(cli, *arguments, code, kernel=KERNEL):
    return cli.fuzz(kernel, *SMALL, *arguments, runs=60, code=code)


def statuses(cli):
    return [row["status"] for row in cli.sql("SELECT status FROM findings")]


def stays_open(cli, *arguments):
    (kernel,) = search(cli, *arguments, code=0)["kernels"]
    assert statuses(cli) == ["open"] and kernel["fixed"] == []
    return next(note for note in kernel["notes"] if "stays open" in note)


def test_a_refusal_fixes_nothing(cli):
    cli.write("mine.py", numpy_kernel(after=WRONG))
    search(cli, code=1)
    cli.write("mine.py", numpy_kernel("assert keys <= 20"))
    assert "its case is refused" in stays_open(cli)


def test_another_failure_fixes_nothing(cli):
    cli.write("mine.py", numpy_kernel(after=WRONG))
    search(cli, code=1)
    cli.write("mine.py", numpy_kernel("if keys > 20: [][0]"))
    search(cli, code=1)
    assert statuses(cli) == ["open", "open"]


@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        ("out *= 1 if safe else 2", ["--param", "safe=true"]),
        ("out = (out.astype('f4').view('i4') & -8192).view('f4')", ["--allow", "tf32"]),
        (WRONG, ["--track-only"]),
    ],
)
def test_only_its_own_settings_fix_a_finding(cli, fault, flags):
    source = numpy_kernel(after=fault, parameters="safe=False")
    cli.write("mine.py", source)
    search(cli, code=1)
    assert "has not changed" in stays_open(cli, *flags)
    cli.write("mine.py", source + "# Other code.")
    assert "under its own settings" in stays_open(cli, *flags)
    cli.write("mine.py", numpy_kernel(parameters="safe=False"))
    search(cli, *flags, code=0)
    assert statuses(cli) == ["fixed"]


def test_luck_fixes_nothing_but_a_change_to_a_helper_does(cli):
    cli.write("helper.py", "import os\ndef gain(keys): return 2 if keys > 20 and os.path.exists('unlucky') else 1")
    cli.write("mine.py", "import helper\n" + numpy_kernel(after="out *= helper.gain(keys)"))
    unlucky = cli.write("unlucky", "")
    search(cli, code=1)
    unlucky.unlink()
    assert "has not changed" in stays_open(cli, "--commit", "another-label")
    cli.write("helper.py", "def gain(keys): return 1")
    search(cli, code=0)
    assert statuses(cli) == ["fixed"]


def test_a_case_that_is_never_decided_can_be_fixed(cli):
    empty = "if keys == 0: return np.zeros_like(q) + {}"
    cli.write("mine.py", numpy_kernel(empty.format(1), declared="zero_sizes=True"))
    (finding,) = cli.json("replay", '{"kv_len":0}', "-k", KERNEL, code=1)["findings"]
    cli.write("mine.py", numpy_kernel(empty.format(0), declared="zero_sizes=True"))
    cli("repro", finding["id"])
    search(cli, code=0)
    assert statuses(cli) == ["fixed"]


def test_every_spelling_of_a_path_is_one_kernel(cli):
    cli.write("a/k.py", numpy_kernel(after=WRONG))
    names = ["a/k.py:attend", "./a/k.py:attend", f"{cli.folder}/a/k.py:attend"]
    ids = {cli.json("replay", CASES, "-k", name, code=1)["findings"][0]["id"] for name in names}
    assert len(ids) == 1 and len(cli.json("replay", CASES, "-k", names[0], "-k", names[1], code=1)["kernels"]) == 1
    assert {row["kernel"] for row in cli.sql("SELECT kernel FROM totals")} == set(names)
    assert cli.json("drift", "-k", names[1])["comparisons"][0]["paired"] == 1
    assert cli.json("report", "-o", "out.html")["kernels"] == [names[0]]
    cli.write("a/k.py", numpy_kernel())
    cli.folder /= "a"
    search(cli, "--db", cli.db, kernel="k.py:attend", code=0)
    assert statuses(cli) == ["fixed"]


def project(cli, name, source):
    """A repository in a folder of that name, whose runs go to the database of `cli`."""
    inner = Cli(cli.write(f"{name}/mine.py", source).parent)
    inner.git("init", "-q")
    inner.git("add", ".")
    inner.git("commit", "-qm", name)
    return inner


@pytest.mark.parametrize("in_git", [False, True])
def test_a_file_of_one_name_in_another_folder_is_another_kernel(cli, in_git):
    def kernel_in(name, source):
        return project(cli, name, source) if in_git else Cli(cli.write(f"{name}/mine.py", source).parent)

    wrong = numpy_kernel(after=WRONG)
    for inner, code in [(kernel_in("a", wrong), 1), (kernel_in("b", numpy_kernel()), 0), (kernel_in("c", wrong), 1)]:
        search(inner, "--db", cli.db, code=code)
        inner("replay", CASES, "-k", KERNEL, "--db", cli.db, code=code)
    assert statuses(cli) == ["open", "open"]
    assert cli.error("drift").count("has a single run") == 3


@pytest.mark.parametrize("depth", [[], ["--depth", "1"]], ids=["whole", "shallow"])
def test_another_clone_is_the_same_kernel(cli, depth):
    first = project(cli, "first", numpy_kernel(after=WRONG))
    first("replay", CASES, "-k", KERNEL, "--db", cli.db, code=1)
    first("drift", "--accept", "--baseline", "mark", "--db", cli.db)
    first.list_as_known("reported", "--db", cli.db)
    first.git("add", ".")
    first.git("commit", "-qm", "Marks")
    cli.git("clone", "-q", *depth, f"file://{first.folder}", "second")
    name = f"second/{KERNEL}"
    cli("replay", CASES, "-k", name, "--known", "second/known.txt")
    assert [step["since"] for step in cli.json("drift", "--baseline", "second/mark")["comparisons"]] == [
        "previous",
        "baseline",
    ]
    cli.write("second/mine.py", numpy_kernel())
    search(cli, kernel=name, code=0)
    assert statuses(cli) == ["fixed"]

"""A finding's `needs` says only what its neighbours showed."""

import pytest
from conftest import numpy_kernel

BEHIND = "np.arange(keys - q.shape[2], keys)[:, None] - np.arange(keys)"
WINDOW = f"if window_left {{}}: bias = np.where({BEHIND} <= window_left, 0, -np.inf)"


def needs(cli, source, case, *arguments):
    cli.write("mine.py", source)
    return cli.json("replay", case, "-k", "mine.py:attend", *arguments, code=1)["findings"][0]["needs"]


@pytest.mark.parametrize(
    ("below", "seen"),
    [
        ("pass", "63 passes"),
        ("assert keys >= 64", "63 is refused"),
        ("if keys < 64: return q * np.nan", "63 fails in another way, as nonfinite"),
    ],
)
def test_a_neighbour_is_said_to_pass_only_if_it_did(cli, below, seen):
    source = numpy_kernel(below, "out *= 2 if keys >= 64 else 1")
    assert needs(cli, source, '{"kv_len":100}') == f"kv_len 64 or more ({seen})"


@pytest.mark.parametrize(("applies", "need"), [("> 0", "window_left 0 (1 passes)"), ("> 1000", "a window")])
def test_one_window_is_told_from_any(cli, applies, need):
    source = numpy_kernel(WINDOW.format(applies), parameters="window_left=-1")
    assert needs(cli, source, '{"kv_len":9,"window_left":0}').split("; ")[0] == need


@pytest.mark.slow
def test_an_earlier_call_is_a_need_only_if_the_case_is_sound_without_it(cli):
    case = '{"kv_len":30,"head_dim":5,"before":[{"kv_len":7,"head_dim":5}]}'
    stateful = "out *= 2 if keys > 20 and any(shape[2:] == (7, 5) for shape in calls) else 1"
    assert "an earlier call" in needs(cli, numpy_kernel(after=stateful), case)
    either_way = "out *= 2 if any(shape[2:] == (7, 5) for shape in calls[:-1]) else np.nan if keys != 7 else 1"
    assert "an earlier call" not in needs(cli, numpy_kernel(after=either_way), case)

import json
import subprocess
import sys

import pytest

from feedline import FeedlineError, storage
from feedline.cli.plot import draw, group_curves, plot_run
from feedline.runs.metrics import read_metrics

RL_LINES = [
    {"step": 0, "kl": 0.1, "reward/math": 0.1, "reward/$x^$": 0.2, "prompts/_own": 3, "note": "a"},
    {"step": 1, "kl": None, "reward/math": 0.4, "reward": 0.3, "valid_reward/math": 0.5},
]


def write_metrics(folder, lines, tail=""):
    text = "".join(json.dumps(line) + "\n" for line in lines) + tail
    storage.write_bytes(f"{folder}/metrics.jsonl", text.encode())


def test_a_source_has_one_colour_in_all_panels():
    line = {"step": 0, "reward/a": 0.1, "reward/b": 0.2, "valid_reward/b": 0.3}
    both, one = ([curve.get_color() for curve in a.lines] for a in draw(group_curves([line])).axes)
    assert both[0] != both[1] == one[0]


def test_keys_share_a_panel_by_their_first_part_and_names_stay_text():
    figure = draw(group_curves(RL_LINES))
    figure.draw_without_rendering()
    assert [a.get_title() for a in figure.axes] == ["reward", "valid_reward", "prompts", "kl"]
    reward, _, prompts, kl = figure.axes
    assert [text.get_text() for text in reward.get_legend().get_texts()] == ["math", "$x^$", "all"]
    assert [text.get_text() for text in prompts.get_legend().get_texts()] == ["_own"]
    assert reward.lines[0].get_xydata().tolist() == [[0, 0.1], [1, 0.4]]
    assert kl.lines[0].get_xydata().tolist() == [[0, 0.1]]


def test_a_spike_in_a_long_run_is_still_drawn():
    lines = ({"step": step, "loss": 9 if step == 12_345 else 1} for step in range(50_000))
    points = draw(group_curves(lines)).axes[0].lines[0].get_xydata().tolist()
    assert len(points) <= 2000
    assert [12_345, 9] in points


def test_the_command_draws_a_killed_run_without_torch(tmp_path):
    write_metrics(tmp_path, RL_LINES, tail='{"step": 2, "rew')
    script = "import sys; sys.modules['torch'] = None; from feedline.cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "plot", tmp_path, "-o", tmp_path / "a.png"], check=True
    )
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_only_an_unfinished_last_line_is_passed_over(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"step": 0, "loss": NaN}\r\n\r\n{"step": 1, "loss": 2}\r\n{"st')
    assert group_curves(read_metrics(str(path))) == {"loss": {"": [(1, 2)]}}
    path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(FeedlineError, match="line 4"):
        plot_run(str(path), str(tmp_path / "a.png"))


def test_run_and_picture_may_be_on_s3(s3):
    write_metrics(f"{s3.url}/run", RL_LINES)
    plot_run(f"{s3.url}/run", f"{s3.url}/curves.svg")
    assert b"<svg" in storage.read_bytes(f"{s3.url}/curves.svg")


@pytest.mark.parametrize(
    ("lines", "output", "message"),
    [
        (None, "a.png", "There is no"),
        ([], "a.png", "no numbers yet"),
        ([{"step": 0}, {"loss": 1}], "a.png", "line 2"),
        ([{"step": 10**400, "loss": 1}, {"step": 1}], "a.png", "line 1"),
        (RL_LINES, "a.txt", "end the name with"),
    ],
)
def test_what_cannot_be_drawn_is_explained(tmp_path, lines, output, message):
    if lines is not None:
        write_metrics(tmp_path, lines)
    with pytest.raises(FeedlineError, match=message):
        plot_run(str(tmp_path), str(tmp_path / output))

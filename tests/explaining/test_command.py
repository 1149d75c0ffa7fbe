import json

import numpy as np
import pytest

from tests.cli.conftest import tilec_command  # noqa: F401

# ruff: noqa: F811


def test_it_explains_the_sizes_of_the_example_unless_told_others(tilec_command):
    text = tilec_command("explain softmax.tile -D M=5000 --target sm_80").stdout
    assert text.startswith("softmax (") and "M = 5000" in text and "for sm_80" in text
    for topic in ("tiles", "tensors", "threads", "registers", "shared", "occupancy", "waves", "bound"):
        assert f"\n  {topic} " in text


def test_files_give_sizes_and_contents_and_json_can_go_with_a_page(tilec_command, tmp_path):
    np.save("starts.npy", np.array([0, 100, 100, 100, 100]))
    line = "explain grouped_matmul.tile starts=starts.npy --target sm_80 --json --html page.html"
    facts = json.loads(tilec_command(line).stdout)
    assert facts["launches"][0]["work"]["operations"] == 2 * 100 * facts["values"]["N"] * facts["values"]["K"]
    assert (tmp_path / "page.html").read_text(encoding="utf-8").startswith("<!doctype html>")


def test_it_takes_the_options_that_change_the_passes(tilec_command):
    facts = json.loads(tilec_command("explain dense.tile --without fuse-stages --json").stdout)
    assert [launch["kernels"] for launch in facts["launches"]] == [["matmul"], ["bias_gelu"]]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("missing.tile", 1, "cannot read missing.tile"),
        ("softmax.tile -D Q=1", 1, "named `Q`"),
        ("softmax.tile -D x=1", 1, "`x`"),
        ("softmax.tile -D M=-1", 1, "cannot be negative"),
        ("softmax.tile x=missing.npy", 1, "cannot read missing.npy"),
        ("vector_add.tile --html no/such/folder.html", 1, "cannot write"),
        ("softmax.tile --json --html -", 2, "standard output"),
    ],
)
def test_bad_input_gets_a_message(tilec_command, line, status, message):
    assert message in tilec_command(f"explain {line}", status).stderr

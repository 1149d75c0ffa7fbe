"""The file of records: its released format, and what happens when it is damaged or stale."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import tilec
from tilec.runtime import driver
from tilec.tuning.records import Records, Setting

VERSION_1 = Path(__file__).with_name("version-1.tuning.json")  # released: never edit it
LARGE = {"M": 4096, "N": 4096, "K": 4096}


@pytest.fixture
def file(tmp_path, examples):
    shutil.copy(examples / "matmul.tile", tmp_path)
    return Path(shutil.copy(VERSION_1, tmp_path / "matmul.tuning.json"))


@pytest.fixture
def matmul(file, monkeypatch):
    """On a machine that seems to have the record's GPU."""
    gpu = SimpleNamespace(
        name="NVIDIA H100 80GB HBM3", target="sm_90a", targets=[], check_usable=lambda: None
    )
    monkeypatch.setattr(driver, "device", lambda ordinal=0: gpu)
    return tilec.load(file.with_name("matmul.tile")).matmul


def key(kernel):
    return {"kernel": kernel, "gpu": "any", "constants": {}, "variant": {}}


def test_a_file_of_version_1_is_obeyed_by_its_own_variant_and_gpu_only(matmul):
    assert "m64n192k16" in matmul.compile(**LARGE).ptx
    assert matmul.compile(**LARGE | {"M": 64}) is matmul.using(tuning=False).compile(**LARGE | {"M": 64})
    driver.device().name = "another GPU"
    assert matmul.compile(**LARGE) is matmul.using(tuning=False).compile(**LARGE)


def test_saving_the_same_record_changes_no_byte(file):
    records = Records(file)
    (entry,) = records.entries().values()
    identity = {name: entry[name] for name in key("")}
    records.save(identity, records.find(identity), entry["measured"])
    assert file.read_bytes() == VERSION_1.read_bytes()


def test_writers_at_once_are_all_kept_in_order(file):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: Records(file).save(key(name), Setting((("S", 2),)), {}), "zayb"))
    assert [entry["kernel"] for entry in json.loads(file.read_text())["records"]] == [
        "a",
        "b",
        "matmul",
        "y",
        "z",
    ]
    assert sorted(path.name for path in file.parent.iterdir()) == ["matmul.tile", file.name]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"version": 1', '"version": 2', "of version 2"),
        ('"tune": {},', "<<<<<<< ours", r"json:10:1: cannot read"),
        ('"tilec tuning"', '"other"', '"format" is not'),
        ('"warps": 4', '"warps": "4"', "object of integers"),
        ('"tune": {}', '"tune": []', 'needs "tune"'),
    ],
)
def test_a_damaged_file_is_ignored_by_calls_and_never_overwritten(file, old, new, problem):
    file.write_text(damaged := VERSION_1.read_text().replace(old, new))
    with pytest.warns(tilec.TileWarning, match=problem):
        assert not Records(file).exist()
    with pytest.raises(tilec.Error, match="cannot read the tuning records"):
        Records(file).save(key("a"), Setting(), {})
    assert file.read_text() == damaged


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"@m": 64', '"@m": 72', "@m cannot have the size 72"),
        ('"@m": 64', '"@rows": 64', "the stage needs @m"),
        ('"warps": 4', '"warps": 8', "8 warps"),
        ('"@k": 64, "@m": 64, "@n": 192', '"@k": 256, "@m": 256, "@n": 256', "shared memory"),
        ('{"0":', '{"7":', "no stage 7"),
        ('"tune": {}', '"tune": {"T": "f16"}', "`T` is no `tune` constant"),
    ],
)
def test_a_record_that_does_not_suit_the_kernel_gives_way_to_the_default(matmul, file, old, new, problem):
    file.write_text(VERSION_1.read_text().replace(old, new))
    with pytest.warns(tilec.TileWarning, match=problem):
        assert matmul.compile(**LARGE) is matmul.using(tuning=False).compile(**LARGE)

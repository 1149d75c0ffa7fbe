"""The disk cache."""

import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
from click.testing import CliRunner

import tilec
import tilec.compiler
from tilec import cache
from tilec.abi import plan
from tilec.api import compile_cache
from tilec.cache import encoding, fingerprint, store
from tilec.cli import main

MAIN = """\
from helpers import scaled
kernel apply[T = f32](x: T[N], out y: T[N]):
    grid n in tiles(N):
        y[n] = scaled(x[n])
"""
HELPERS = "const FACTOR = 2\nfn scaled(x):\n    return x * FACTOR + 1\n"
X = np.arange(8, dtype=np.float32)

RUN = """
import sys, numpy, tilec
y = tilec.load(sys.argv[1]).apply.using(backend="sim")(numpy.arange(8, dtype="f4"))
print(y.sum(), *sorted({"xdsl", "lark", "networkx"} & sys.modules.keys()))
"""
# They are forked after the slow imports, and so they also reach the cache at much the same time.
RUN_EIGHT = f"""
import os, tilec.compiler, tilec.frontend.lowering.module, tilec.runtime.sim
from tilec.frontend.program import load_source
load_source("const N = 1")
for _ in range(3):
    os.fork()
exec({RUN!r})
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "helpers.tile").write_text(HELPERS)
    (tmp_path / "main.tile").write_text(MAIN)
    return tmp_path / "main.tile"


@pytest.fixture
def compiles(monkeypatch):
    """The variants that reach the compiler."""
    variants, compile_kernel = [], tilec.compiler.compile_kernel

    def counted(module, variant, pipeline):
        variants.append(variant)
        return compile_kernel(module, variant, pipeline)

    monkeypatch.setattr(tilec.compiler, "compile_kernel", counted)
    return variants


def run(file, x=X):
    return tilec.load(file).apply.using(backend="sim")(x)


def edit(path, old, new):
    """Keeps the file's size and time."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_eight_processes_share_an_empty_cache_and_the_next_needs_no_compiler(
    file, cache_folder, child_environment
):
    def printed_by(script):
        environment = child_environment | {"TILEC_CACHE_DIR": str(cache_folder), "PYTHONUNBUFFERED": ""}
        return subprocess.check_output([sys.executable, "-c", script, file], env=environment, text=True)

    assert [line.split()[0] for line in printed_by(RUN_EIGHT).splitlines()] == ["64.0"] * 8
    assert printed_by(RUN) == "64.0\n"
    assert {path.suffix for path in cache_folder.iterdir()} == {".tilec"}


def test_an_edit_to_an_import_is_seen_though_size_and_time_stay(file, backend):
    def run():
        return tilec.load(file).apply.using(backend=backend)(X)

    assert np.array_equal(run(), 2 * X + 1)
    edit(file.with_name("helpers.tile"), "= 2", "= 3")
    assert np.array_equal(run(), 3 * X + 1)
    edit(file.with_name("helpers.tile"), "+ 1", "- 1")
    assert np.array_equal(run(), 3 * X - 1)
    file.with_name("helpers.tile").unlink()
    with pytest.raises(tilec.CompileError, match=r"main.tile:1:.*cannot read"):
        run()


def test_a_loaded_program_stays_as_it_was_loaded(file):
    tilec.load(file)
    unparsed = tilec.load(file).apply
    edit(file.with_name("helpers.tile"), "= 2", "= 3")
    assert np.array_equal(unparsed(X), 2 * X + 1)


def test_all_that_changes_a_binary_is_in_its_key(file, compiles, monkeypatch):
    def misses(*arguments, **keywords):
        compiles.clear()
        tilec.load(file).apply.compile(*arguments, **keywords)
        return bool(compiles)

    assert misses(X) and not misses(X + 1)
    assert misses(X.astype(np.float16)) and misses(X[::2]) and misses(X, target="sm_80")
    assert misses(X, pipeline=tilec.Pipeline.default())
    assert not misses(X)
    monkeypatch.setattr(compile_cache, "_assembler_version", lambda: "14.0")
    assert misses(X)
    monkeypatch.setattr(fingerprint, "of_compiler", lambda: ("another",))
    assert misses(X)


def test_an_edit_to_tilec_changes_the_fingerprint_and_stops_a_running_process_from_writing(
    tmp_path, monkeypatch, cache_folder
):
    assert {name.split("-")[0] for name in fingerprint.of_compiler()[2]} >= {"xdsl", "numpy"}
    copy = shutil.copytree(
        fingerprint.PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(fingerprint, "PACKAGE", str(copy))
    monkeypatch.setattr(fingerprint, "_own_files", fingerprint._own_files.__wrapped__)
    assert fingerprint.is_current()
    edit(copy / "frontend" / "prelude.tile", "return", "RETURN")
    cache.put("key", "value")
    assert not fingerprint.is_current() and not cache_folder.exists()


def test_any_damage_is_a_miss_that_mends_the_entry(file, cache_folder, compiles):
    run(file)
    whole = {path: path.read_bytes() for path in cache_folder.iterdir()}
    damages = [
        lambda old: b"",
        lambda old: old[: len(old) // 2],
        lambda old: old[:-9] + bytes([old[-9] ^ 1]) + old[-8:],
        lambda old: next(other for other in whole.values() if other != old),
    ]
    for damage in damages:
        for path, contents in whole.items():
            path.write_bytes(damage(contents))
        assert np.array_equal(run(file), 2 * X + 1)
    assert np.array_equal(run(file), 2 * X + 1)
    assert len(compiles) == 1 + len(damages)


def test_a_read_only_cache_is_read(file, cache_folder, compiles, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError  # as the modes do, for anyone but root

    run(file)
    cache_folder.chmod(0o555)
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(store, "replace_file", refuse)
    try:
        assert np.array_equal(run(file), 2 * X + 1) and len(compiles) == 1
        assert np.array_equal(run(file, X[::2]), 2 * X[::2] + 1)
    finally:
        cache_folder.chmod(0o755)


def test_a_cache_that_cannot_be_made_or_is_off_stops_nothing(file, cache_folder, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_BYTES", "0")
    assert np.array_equal(tilec.load(file).apply(X), 2 * X + 1) and not cache_folder.exists()
    assert "off: TILEC_CACHE_BYTES is 0" in CliRunner().invoke(main, ["doctor"]).output
    monkeypatch.setenv("TILEC_CACHE_BYTES", "2 GB")
    with pytest.warns(tilec.TileWarning, match="'2 GB' is no number of bytes"):
        assert store.limit() == store.DEFAULT_LIMIT
    monkeypatch.delenv("TILEC_CACHE_BYTES")
    monkeypatch.setenv("TILEC_CACHE_DIR", str(file / "under a file"))
    assert np.array_equal(tilec.load(file).apply(X), 2 * X + 1)
    assert "not writable" in CliRunner().invoke(main, ["doctor"]).output


def test_the_entries_used_last_stay_within_the_limit(cache_folder, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_BYTES", str(limit := 1 << 18))
    cache_folder.mkdir()
    notes, draft = cache_folder / "notes.tilec", cache_folder / f".tilec-{'0' * 16}"
    for path in (notes, draft):
        path.write_text("not an entry")
        os.utime(path, (0, 0))
    cache.put("favourite", "kept")
    for number in range(100):
        for entry in store.files_in(cache_folder):  # a file's clock is too coarse to order these
            os.utime(entry.path, (0, entry.used_at - 1))
        assert cache.get("favourite") == "kept"
        cache.put(number, "x" * 9000)
        assert sum(path.stat().st_size for path in cache_folder.iterdir()) <= limit
    cache.put("too large", "x" * limit)
    assert cache.get(99) and cache.get(90) and not cache.get(0) and not cache.get("too large")
    assert notes.exists() and not draft.exists()
    report = CliRunner().invoke(main, ["doctor"]).output
    assert f"{cache_folder}: {len(store.files_in(cache_folder))} entries, 0.2 of 0.2 MiB\n" in report


def test_a_hit_gives_the_warnings_of_the_compile_once(monkeypatch):
    source = """\
kernel pick(x: f32[M, 4], label: i32[M], out y: f32[M]):
    grid m in tiles(M, size=4):
        y[m] = sum(x[m, label[m]], axis=1)
"""
    compile_kernel = tilec.compiler.compile_kernel

    def spilling(*arguments):
        warnings.warn("it spills", tilec.TileWarning, stacklevel=1)
        return compile_kernel(*arguments)

    monkeypatch.setattr(tilec.compiler, "compile_kernel", spilling)
    with warnings.catch_warnings(action="ignore"):
        tilec.loads(source).pick.compile()
    for target in (None, "sm_80", "sm_80"):
        with pytest.warns(tilec.TileWarning) as caught:
            tilec.loads(source).pick.compile(target=target)
        assert [str(warning.message)[:10] for warning in caught] == ["<string>:3", "it spills"]


@pytest.mark.parametrize("name", ["matmul", "split_k_matmul", "layer_norm"])
def test_a_hit_equals_what_was_compiled(examples, name, compiles):
    made, found = (tilec.load(examples / f"{name}.tile")[name] for _ in range(2))
    assert made.compile() == found.compile() and len(compiles) == 1
    assert made.declaration == found.declaration
    assert made.kernel_cache.instance({}).signature == found.kernel_cache.instance({}).signature


def test_a_signature_too_deep_to_encode_is_only_not_kept():
    source = f"kernel k(x: f32[N], out y: f32[N{' // 3' * 120}]):\n    grid:\n        y[0] = x[0]\n"
    assert list(tilec.loads(source)) == ["k"]


def test_values_keep_their_types_and_bits():
    value = (
        1,
        1.0,
        True,
        -0.0,
        float("inf"),
        float("nan"),
        1 << 100,
        [b"\0"],
        {"é\udc80": None},
        plan.Address("x"),
    )
    assert repr(encoding.decode(encoding.encode(value))) == repr(value)
    with pytest.raises(ValueError, match="not plain data"):
        encoding.encode(print)
    with pytest.raises(ValueError, match="not an encoded value"):
        encoding.decode(b'["os.getcwd"]')


def test_a_sweep_of_matmul_compiles_at_most_twelve_variants(examples, monkeypatch):
    variants = []
    nothing = plan.Compiled("sm_90a", "", b"", ())
    monkeypatch.setattr(
        tilec.compiler, "compile_kernel", lambda _, variant, __: variants.append(variant) or nothing
    )
    matmul, a = tilec.load(examples / "matmul.tile").matmul, np.zeros((4096, 64), np.float16)
    for rows in range(1, 4097):
        matmul.compile(a[:rows], a[:64])
    assert 1 < len(variants) <= 12

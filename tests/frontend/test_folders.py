"""Imports from other folders and from installed packages."""

import pickle

import numpy as np
import pytest

import tilec

KERNEL = "\nkernel k(out y: i32[]):\n grid:\n  y[()] = A\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_folders_beside_and_above(tmp_path):
    files = {"common.tile": "const B = 3", "app/lib/acts.tile": "from ...common import B\nconst C = 2 * B"}
    main = "from lib.acts import C\nfrom ..common import B\nconst A = B + C"
    write(tmp_path, files | {"app/main.tile": main + KERNEL})
    assert tilec.load(tmp_path / "app/main.tile").k() == 9


def test_a_package_is_found_last_and_anew_at_each_load(tmp_path, monkeypatch):
    main = "from some_tiles.sub.acts import A" + KERNEL
    write(tmp_path, {"app/main.tile": main})
    for number in (1, 2):
        package = {"__init__.py": "raise SystemExit", "base.tile": f"const A = {number}"}
        write(tmp_path / f"site{number}/some_tiles", package | {"sub/acts.tile": "from ..base import A"})
        monkeypatch.syspath_prepend(tmp_path / f"site{number}")
        assert tilec.load(tmp_path / "app/main.tile").k() == tilec.loads(main).k() == number
    saved = pickle.dumps(tilec.load(tmp_path / "app/main.tile"))
    write(tmp_path, {"app/some_tiles/sub/acts.tile": "const A = 3"})
    assert tilec.load(tmp_path / "app/main.tile").k() == 3
    assert pickle.loads(saved).k() == 2

    write(tmp_path, {"site2/some_tiles/base.tile": "from ..other import A"})
    with pytest.raises(tilec.CompileError, match="leads out of the package"):
        tilec.loads(main)


def test_a_missing_file_is_named(tmp_path):
    write(tmp_path, {"main.tile": "\nfrom no_tiles.acts import A"})
    with pytest.raises(tilec.CompileError, match=r"cannot read .*no_tiles.acts\.tile") as caught:
        tilec.load(tmp_path / "main.tile")
    assert caught.value.place.line == 2


def test_a_kernel_takes_another_files_fn():
    layer = tilec.loads("kernel k[act = abs](inout x: f32[N]):\n grid n in tiles(N):\n  x[n] = act(x[n])").k
    libraries = [
        tilec.loads(f"const C = {c}\nfn gelu(x):\n return x * C\nfn bad(x):\n return y") for c in (2, 3)
    ]
    x = np.ones(3, np.float32)
    for library in libraries:  # neither is the built-in `gelu`, or the other
        layer(x, act=pickle.loads(pickle.dumps(library.gelu)))
    assert x.tolist() == [6] * 3 and list(libraries[0]) == []
    assert (
        layer.classify((), {"act": libraries[0].gelu}).instance.signature.constants["act"]
        == libraries[0].gelu
    )
    with pytest.raises(tilec.CompileError, match=r"`y` is not defined.*\n return y"):
        layer(x, act=libraries[0].bad)
    with pytest.raises(tilec.ArgumentError, match="is a fn, not a kernel"):
        libraries[0].gelu(x)

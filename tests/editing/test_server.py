"""`tilec lsp` in a process of its own, through pygls's client, on standard input and output."""

import asyncio
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from lsprotocol import types
from pygls import uris
from pygls.lsp.client import LanguageClient

from tilec.frontend.library import BUILTINS
from tilec.lsp.text import Text

LIBRARY = '''\
const GAIN = 2

fn boost(x):
    """Not ```markdown```."""
    return x * GAIN
'''
SOURCE = """\
from library import boost as louder

kernel matmul[T = f16](a: T[M, K], b: T[K, N], out c: T[M, N]):
    grid m in tiles(M), n in tiles(N):
        acc = zeros([m, n], f32)
        total = 0
        for k in tiles(K):
            acc += a[m, k] @ b[k, n]
            total += sum(a[m, k])
        c[m, n] = tanh(louder(acc))

fn same(v):
    return v

kernel rows(x: f32[R, 8], out y: f32[R]):
    temp parts: f32[R]
    grid m in tiles(R):
        print("😀é"); größe = sum(same(x[m, :]), axis=1)  # größe
        parts[m] = same(größe)
    grid  m in range(R):
        y[m] = parts[m] - sum(parts[:])

kernel twice(p: f32[8, 8], out q: f32[8, 8]):
    matmul(p, p, c=q)
"""


class Editor:
    """A place is given as some text of the buffer, with `|` for the cursor."""

    def __init__(self, loop, environment):
        self.loop, self.client = loop, LanguageClient("test", "1")
        self.texts, self.published, self.version = {}, defaultdict(asyncio.Queue), 0

        @self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def published(event):
            self.published[event.uri].put_nowait(event)

        self.wait(self.client.start_io(sys.executable, "-m", "tilec", "lsp", env=environment))
        self.wait(self.client.initialize_async(types.InitializeParams(types.ClientCapabilities())))
        self.client.initialized(types.InitializedParams())

    def wait(self, awaitable):
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, 60))

    def type(self, uri, text):
        self.version += 1
        if uri in self.texts:
            document = types.VersionedTextDocumentIdentifier(version=self.version, uri=uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))
        else:
            item = types.TextDocumentItem(uri, "tile", self.version, text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        self.texts[uri] = text

    def close(self, uri):
        del self.texts[uri]
        self.client.text_document_did_close(
            types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri))
        )

    def problems(self, uri):
        return self.wait(self.published[uri].get()).diagnostics

    def position(self, uri, marked):
        text = self.texts.get(uri) or Path(uris.to_fs_path(uri)).read_text(encoding="utf-8")
        *above, line = text[: text.index(marked.replace("|", "")) + marked.index("|")].split("\n")
        return types.Position(len(above), len(line.encode("utf-16-le")) // 2)

    def at(self, uri, marked):
        return {"text_document": types.TextDocumentIdentifier(uri), "position": self.position(uri, marked)}

    def start_hover(self, uri, marked):
        return self.loop.create_task(
            self.client.text_document_hover_async(types.HoverParams(**self.at(uri, marked)))
        )

    def hover(self, uri, marked):
        found = self.wait(self.start_hover(uri, marked))
        return found and "\n".join(found.contents.value.split("\n")[1:-1])

    def definition(self, uri, marked):
        return self.wait(
            self.client.text_document_definition_async(types.DefinitionParams(**self.at(uri, marked)))
        )

    def completions(self, uri, marked):
        asked = self.client.text_document_completion_async(types.CompletionParams(**self.at(uri, marked)))
        return {item.label: item.detail for item in self.wait(asked)}


@pytest.fixture(scope="module")
def running(child_environment):
    loop = asyncio.new_event_loop()
    editor = Editor(loop, child_environment)
    yield editor
    editor.wait(editor.client.shutdown_async(None))
    editor.client.exit(None)
    editor.wait(editor.client.stop())
    loop.close()


@pytest.fixture
def editor(running):
    yield running
    for uri in list(running.texts):
        running.close(uri)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "a földer").mkdir()
    (folder / "library.tile").write_text(LIBRARY)
    return folder


@pytest.fixture
def main(editor, folder):
    """A buffer that was never saved."""
    editor.type(uri := (folder / "main.tile").as_uri(), SOURCE)
    return uri


def test_errors_come_and_go_with_the_typing(editor, main):
    assert not editor.problems(main)
    editor.type(
        main, SOURCE.replace("e = sum(", "e = summ(").replace("b[k, n]", "b[n, k]").replace("\n", "\r\n")
    )
    mismatch, unknown, *_ = editor.problems(main)
    assert mismatch.range.start == editor.position(main, "|@")
    assert unknown.range == types.Range(editor.position(main, "|summ"), editor.position(main, "summ|"))
    assert unknown.message.startswith("`summ` is not defined\nhint: ") and "`sum`" in unknown.message
    editor.type(main, SOURCE.replace("total = 0", "total = (0"))
    assert [problem.message for problem in editor.problems(main)] == ["this `(` is never closed"]
    editor.type(main, SOURCE.replace("y[m] = parts", "y = parts"))
    assert [problem.severity for problem in editor.problems(main)] == [types.DiagnosticSeverity.Warning]
    editor.close(main)
    assert not editor.problems(main)


def test_an_import_is_read_from_its_buffer_and_its_errors_show_in_the_importer(editor, main, folder):
    assert not editor.problems(main)
    library = (folder / "library.tile").as_uri()
    for old, new, shown, origin in [
        ("x * G", "z * G", "|louder(", "|z * G"),
        ("x * G", "x ? G", "|library", "|?"),
    ]:
        editor.type(library, LIBRARY.replace(old, new))
        (problem,) = editor.problems(main)
        assert problem.range.start == editor.position(main, shown)
        there = problem.related_information[0].location
        assert (there.uri, there.range.start) == (library, editor.position(library, origin))
    editor.close(library)
    assert not editor.problems(main)


def test_an_import_through_a_link_is_read_from_its_buffer(editor, folder):
    (folder / "linked.tile").symlink_to("library.tile")
    editor.type((folder / "library.tile").as_uri(), "const UNSAVED = 1")
    editor.type(main := (folder / "main.tile").as_uri(), "from linked import UNSAVED")
    assert not editor.problems(main)


def test_imports_from_above_and_unrolled_loops(editor, folder):
    (folder / "inner").mkdir()
    editor.type(library := (folder / "library.tile").as_uri(), "\nconst TAPS = ((-1, 2), (1, 3))")
    source = """from ..library import TAPS
kernel blur(x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        for d, w in TAPS:
            y[n] = gelu(x[n + d]) * w
"""
    editor.type(main := (folder / "inner/main.tile").as_uri(), source)
    assert not editor.problems(main)
    found = editor.definition(main, "in |TAPS")
    assert (found.uri, found.range.start) == (library, editor.position(library, "|TAPS"))
    assert editor.hover(main, "for |d") == "d: constant -1 | constant 1"
    assert editor.definition(main, "* |w").range.start == editor.position(main, "d, |w")
    found = editor.definition(main, "|gelu")
    assert found.range.start == editor.position(found.uri, "fn |gelu(")
    assert all(map(str.isidentifier, editor.completions(main, "* w|")))


def test_a_buffer_without_a_file(editor):
    editor.type("untitled:1", "# \f\u2028\nconst A = 1\nconst B = A\nfrom other import C")
    assert "no folder" in editor.problems("untitled:1")[0].message
    assert editor.definition("untitled:1", "= |A").uri == "untitled:1"


def test_hover(editor, main):
    wanted = {
        "|total = 0": "total: constant 0",
        "a|cc +=": "acc: tile f32[m, n]",
        "|total +=": "total: scalar f32",  # not the loop's first guess
        "|a[m, k]": "a: tensor f16[M, K], read only\na[…]: tile f16[m, k]",  # not the caller's f32
        "|@": "… @ …: tile f32[m, n]",
        "out |c": "c: tensor f16[M, N]",
        "[|T = ": "T: type f16",
        "grid |m in tiles": "m: range of m",
        "grid  |m": "m: scalar i64",
        "temp |parts": "parts: tensor f32[R]",
        "|größe = ": "größe: tile f32[m]",
        "return |v": "v: tile f32[m, 8] | tile f32[m]",
        "|tanh": "tanh(x)\ntanh(…): tile f32[m, n]",
        "|louder(": 'fn boost(x):\n    """Not ```markdown```."""\nlouder(…): tile f32[m, n]',
        "# gr|öße": None,
        "|c=q": None,
    }
    assert {marked: editor.hover(main, marked) for marked in wanted} == wanted
    assert editor.wait(editor.start_hover(main, "|louder(")).contents.value.startswith("````tile\n")


def test_definitions(editor, main, folder):
    library = (folder / "library.tile").as_uri()
    for use, uri, target in [
        ("louder(|acc", main, "|acc = "),
        ("same(größe|)", main, "|größe = "),
        ("@ |b", main, "|b: T"),
        ("tiles(|K)", main, "T[M, |K]"),
        ("b: |T", main, "[|T = "),
        ("parts[|m] =", main, "grid |m in tiles(R)"),
        ("y[|m]", main, "grid  |m"),
        ("= |parts", main, "temp |parts"),
        ("|same(x", main, "fn |same"),
        ("|matmul(p", main, "kernel |matmul"),
        ("|louder(", library, "fn |boost"),
        ("import |boost", library, "fn |boost"),
        ("from |library", library, "|const"),
    ]:
        found = editor.definition(main, use)
        assert (found.uri, found.range.start) == (uri, editor.position(uri, target)), use
    found = editor.definition(main, "|tanh")
    assert found.uri.endswith(".tile") and found.range.start == editor.position(found.uri, "fn |tanh(")
    assert editor.definition(main, "|axis=") is None


def test_completion_on_a_line_that_does_not_parse_yet(editor, main):
    editor.type(main, SOURCE.replace("c[m, n] = tanh(louder(acc))", "c[m, n] = tanh(ac"))
    offered = editor.completions(main, "tanh(ac|")
    assert {*BUILTINS, "grid", "louder", "same", "rows", "acc", "m", "K", "T"} <= offered.keys()
    assert offered["a"] == "tensor f16[M, K], read only" and "größe" not in offered
    for typed, has, lacks in [("m.", "index", "T"), ("a.", "shape", "to"), ("a[m, :].", "T", "index")]:
        editor.type(main, SOURCE.replace("total = 0", f"total = {typed}"))
        offered = editor.completions(main, f"total = {typed}|")
        assert has in offered and lacks not in offered
    assert editor.completions(main, "# gr|") == {}


def test_each_grid_is_explained_while_other_requests_are_answered(editor, main):
    outdated = editor.start_hover(main, "|grid  m")
    assert editor.hover(main, "|acc = ") and not outdated.done()
    editor.type(main, SOURCE.replace("    temp parts", "    example R = 77\n    temp parts"))
    assert editor.wait(outdated) is None
    first, second = (editor.hover(main, grid) for grid in ("|grid m in tiles(R)", "|grid  m"))
    assert "R = 77" in first and "store parts" in first and "store y" not in first
    assert "store y" in second and "store parts" not in second


@pytest.mark.parametrize(("encoding", "units"), [("utf-8", 9), ("utf-16", 4), ("utf-32", 3)])
def test_positions_in_each_encoding(encoding, units):
    text = Text("f", "\ufeff😀éx")
    assert text.place(0, units, encoding) == ("f", 1, 3)
    assert text.position(text.place(0, units, encoding), encoding) == (0, units)


def test_without_the_extra(child_environment):
    script = "import sys; sys.modules['pygls'] = None; from tilec.cli import main; main(['lsp'])"
    ended = subprocess.run(
        [sys.executable, "-c", script], env=child_environment, text=True, capture_output=True
    )
    assert (
        ended.returncode == 1 and "pip install '.[lsp]'" in ended.stderr and "Traceback" not in ended.stderr
    )

"""The protocol: buffers, positions and when to analyze. The event loop never runs the compiler."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from lsprotocol import types
from pygls import uris
from pygls.lsp.server import LanguageServer

import tilec
from tilec.errors import CompileError, Place, TileWarning
from tilec.frontend.source import path_of, read_source
from tilec.lsp import queries
from tilec.lsp.analysis import Analysis, Problem, analyze
from tilec.lsp.decisions import explain_elsewhere, text_for_grid
from tilec.lsp.text import Text

_PAUSE_SECONDS = 0.15  # in the typing, before errors are looked for


@dataclass
class _Version:
    """The work on one state of a buffer and of the files that it imports."""

    publishing: asyncio.Task[None]
    analysis: asyncio.Future[Analysis] | None = None
    explanations: dict[str, asyncio.Task[dict[str, Any]]] = field(default_factory=dict)  # by kernel

    def abandon(self) -> None:
        for task in (self.publishing, *self.explanations.values()):
            task.cancel()


class Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts: pygls would apply an edit to the wrong line after a form feed or a U+2028.
        super().__init__("tilec", tilec.__version__, text_document_sync_kind=types.TextDocumentSyncKind.Full)
        self._versions: dict[str, _Version] = {}  # by URI
        self._frontend = ThreadPoolExecutor(1)

    def refresh(self, changed: str | None) -> None:
        """Starts again on this buffer, and on all that import anything."""
        documents = {document.uri: document for document in self.workspace.text_documents.values()}
        importers = (uri for uri, document in documents.items() if re.search(r"\bimport\b", document.source))
        for uri in {changed, *importers} if changed else set(importers):
            if old := self._versions.pop(uri, None):
                old.abandon()
            if uri in documents:
                self._versions[uri] = _Version(asyncio.create_task(self._publish(uri)))

    async def _publish(self, uri: str) -> None:
        await asyncio.sleep(_PAUSE_SECONDS)
        try:
            analysis = await self._analysis(self._versions[uri], uri)
            diagnostics = [self._diagnostic(analysis, problem) for problem in analysis.problems]
        except Exception as error:  # a bug of ours, which must not leave old errors standing
            traceback.print_exc()
            self.window_show_message(
                types.ShowMessageParams(types.MessageType.Error, f"tilec failed: {error!r}")
            )
            diagnostics = []
        version = self.workspace.get_text_document(uri).version
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, diagnostics, version))

    async def _analysis(self, version: _Version, uri: str) -> Analysis:
        if version.analysis is None:
            loop = asyncio.get_running_loop()
            version.analysis = loop.run_in_executor(self._frontend, analyze, _name_of(uri), self._buffers())
        return await asyncio.shield(version.analysis)  # others may wait for it too

    async def _look(self, at: Any) -> tuple[_Version, Analysis, Place] | None:
        if (version := self._versions.get(at.text_document.uri)) is None:
            return None
        analysis = await self._analysis(version, at.text_document.uri)
        return version, analysis, analysis.text.place(at.position.line, at.position.character, self._encoding)

    async def hover(self, at: types.HoverParams) -> types.Hover | None:
        if (found := await self._look(at)) is None:
            return None
        version, analysis, place = found
        word = analysis.text.word_at(place)
        if word and (code := queries.hover(analysis, word)):
            return types.Hover(self._markup(code, "tile"), self._range(analysis.text, word.place))
        if not analysis.is_whole or (grid := queries.grid_at(analysis, place)) is None:
            return None
        kernel, place = grid
        if version is not self._versions.get(at.text_document.uri):
            return None
        if kernel not in version.explanations:
            explaining = explain_elsewhere(place.file, analysis.sources, kernel)
            version.explanations[kernel] = asyncio.create_task(explaining)
        await asyncio.wait([task := version.explanations[kernel]])  # it goes on if the editor stops waiting
        return None if task.cancelled() else types.Hover(self._markup(text_for_grid(task.result(), place)))

    async def definition(self, at: types.DefinitionParams) -> types.Location | None:
        if (found := await self._look(at)) is None:
            return None
        _, analysis, place = found
        target = (word := analysis.text.word_at(place)) and queries.definition(analysis, word)
        return self._location(target) if target else None

    async def completion(self, at: types.CompletionParams) -> list[types.CompletionItem]:
        found = await self._look(at)
        return [
            types.CompletionItem(
                name,
                kind=types.CompletionItemKind[kind],
                detail=detail,
                sort_text=f"{kind != 'Variable':d}{name}",
            )
            for name, kind, detail in (queries.completions(*found[1:]) if found else ())
        ]

    @property
    def _encoding(self) -> str:
        encoding = self.workspace.position_encoding or "utf-16"
        return getattr(encoding, "value", encoding)

    def _buffers(self) -> dict[str, str]:
        return {
            _name_of(document.uri): document.source for document in self.workspace.text_documents.values()
        }

    def _range(self, text: Text, place: Place) -> types.Range:
        ends = (text.position(end, self._encoding) for end in (place, text.end_of_token(place)))
        return types.Range(*(types.Position(*end) for end in ends))

    def _location(self, place: Place) -> types.Location:
        name = path_of(place.file)
        uri, source = uris.from_fs_path(os.path.normpath(name)) or name, ""
        open_files = {_identity(_name_of(d.uri)): d for d in self.workspace.text_documents.values()}
        if document := open_files.get(_identity(name)):
            uri, source = document.uri, document.source
        else:
            with contextlib.suppress(CompileError):
                source = read_source(name)
        return types.Location(uri, self._range(Text(name, source), place))

    def _diagnostic(self, analysis: Analysis, problem: Problem) -> types.Diagnostic:
        origins = [self._location(problem.origin)] if problem.origin else []
        return types.Diagnostic(
            self._range(analysis.text, problem.place),
            problem.message,
            types.DiagnosticSeverity.Warning if problem.is_warning else types.DiagnosticSeverity.Error,
            source="tilec",
            related_information=[types.DiagnosticRelatedInformation(at, "here") for at in origins] or None,
        )

    def _markup(self, code: str, language: str = "text") -> types.MarkupContent:
        """In a fence that nothing in the user's text can close."""
        hover = (abilities := self.client_capabilities.text_document) and abilities.hover
        if hover and hover.content_format and types.MarkupKind.Markdown not in hover.content_format:
            return types.MarkupContent(types.MarkupKind.PlainText, code)
        fence = "`" + max(["``", *re.findall("`+", code)], key=len)
        return types.MarkupContent(types.MarkupKind.Markdown, f"{fence}{language}\n{code}\n{fence}")


def _name_of(uri: str) -> str:
    """A buffer that is no file has a name like that of a string, and so no folder to import from."""
    return (uri.startswith("file:") and uris.to_fs_path(uri)) or f"<{uri}>"


def _identity(name: str) -> str:
    return name if name.startswith("<") else os.path.realpath(name)


def serve() -> None:
    """On standard input and output, until the editor says `exit` or goes away."""
    warnings.simplefilter("ignore", TileWarning)  # they become diagnostics
    server = Server()

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def opened(event: types.DidOpenTextDocumentParams) -> None:
        server.refresh(event.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def changed(event: types.DidChangeTextDocumentParams) -> None:
        server.refresh(event.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def closed(event: types.DidCloseTextDocumentParams) -> None:
        server.refresh(event.text_document.uri)
        server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(event.text_document.uri, []))

    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def saved(_: types.DidSaveTextDocumentParams) -> None:
        server.refresh(None)

    @server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
    def changed_on_disk(_: types.DidChangeWatchedFilesParams) -> None:
        server.refresh(None)

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    async def hover(at: types.HoverParams) -> types.Hover | None:
        return await server.hover(at)

    @server.feature(types.TEXT_DOCUMENT_DEFINITION)
    async def definition(at: types.DefinitionParams) -> types.Location | None:
        return await server.definition(at)

    @server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["."]))
    async def completion(at: types.CompletionParams) -> list[types.CompletionItem]:
        return await server.completion(at)

    server.start_io()

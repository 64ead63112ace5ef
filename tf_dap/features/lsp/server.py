"""Serves the Language Server Protocol. It offers nothing that a Python language server does, so both can run."""

from __future__ import annotations

import asyncio
import functools
import logging
from typing import NamedTuple

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.workspace import PositionCodec

from tf_dap.features.editor import run_map
from tf_dap.features.lsp import inline_values, last_run, mistakes, print_fix
from tf_dap.features.lsp.document import Document
from tf_dap.features.lsp.names import NameIndex

_POLL_SECONDS = 0.5
_SERVER_NAME = "tf-dap"


class _FileVersion(NamedTuple):
    """Tells whether a file has been written or replaced."""

    modified_ns: int
    inode: int


class _Analysis:
    """All that the server works out from one version of a file's text."""

    def __init__(self, text: str, codec: PositionCodec) -> None:
        self.document = Document(text, codec)
        self.names = NameIndex(self.document.tree)
        may_have_graphs = "tensorflow" in text or "keras" in text
        self.mistakes = mistakes.find_mistakes(self.names) if may_have_graphs else []

    def diagnostic(self, mistake: mistakes.Mistake) -> types.Diagnostic:
        place = self.document.range_of(mistake.call)
        message = mistakes.MESSAGES[mistake.code]
        return types.Diagnostic(place, message, types.DiagnosticSeverity.Warning, mistake.code, source=_SERVER_NAME)


@functools.lru_cache(maxsize=32)
def _analyse(text: str, codec: PositionCodec) -> _Analysis:
    return _Analysis(text, codec)


class _Server(LanguageServer):
    run_map_watcher: asyncio.Task[None] | None = None
    has_shut_down = False

    def analysis(self, uri: str) -> _Analysis:
        """A file that is not open counts as empty: pygls would read it from disk, in what may be the wrong encoding."""
        file = self.workspace.get_text_document(uri)
        is_open = file.version is not None
        text = file.source if is_open else ""
        return _analyse(text, self.workspace.position_codec)

    def document_and_run_map(self, uri: str) -> tuple[Document, run_map.RunMap]:
        """A file, and what the last debug run noted of it. The notes are empty if the text has changed since."""
        document = self.analysis(uri).document
        path = self.workspace.get_text_document(uri).path
        notes = run_map.load(path, document.text) or run_map.RunMap("")
        return document, notes

    async def watch_run_maps(self) -> None:
        """Have the client ask again for hints and lenses whenever the run map of an open file changes.

        This polls, because few clients will watch a folder outside the workspace.
        """
        capabilities = self.client_capabilities.workspace
        if not capabilities:
            return
        previous: dict[str, _FileVersion | None] = {}
        while True:
            current = {file.path: _run_map_version(file.path) for file in self.workspace.text_documents.values()}
            if any(version != previous.get(path) for path, version in current.items()):
                self._ask_for_refresh(capabilities)
            previous = current
            await asyncio.sleep(_POLL_SECONDS)

    def _ask_for_refresh(self, capabilities: types.WorkspaceClientCapabilities) -> None:
        if capabilities.inlay_hint and capabilities.inlay_hint.refresh_support:
            self.workspace_inlay_hint_refresh(None)
        if capabilities.code_lens and capabilities.code_lens.refresh_support:
            self.workspace_code_lens_refresh(None)


def _run_map_version(source_path: str) -> _FileVersion | None:
    try:
        status = run_map.location(source_path).stat()
    except (OSError, ValueError):
        return None
    return _FileVersion(status.st_mtime_ns, status.st_ino)


# Full sync, because pygls applies a partial change to the wrong line after a form feed or U+2028.
_server = _Server(_SERVER_NAME, "", types.TextDocumentSyncKind.Full)


def serve() -> int:
    """Serve one client on standard input and output, and return the exit status."""
    logging.getLogger("pygls").setLevel(logging.ERROR)  # it warns of each request that is cancelled too late
    _server.start_io()
    return 0 if _server.has_shut_down else 1


@_server.feature(types.INITIALIZED)
def _initialized(server: _Server, params: types.InitializedParams) -> None:
    server.run_map_watcher = asyncio.ensure_future(server.watch_run_maps())


@_server.feature(types.SHUTDOWN)
def _shut_down(server: _Server, params: None) -> None:
    server.has_shut_down = True
    if server.run_map_watcher:
        server.run_map_watcher.cancel()


@_server.feature(types.TEXT_DOCUMENT_DID_OPEN)
@_server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
@_server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _publish_diagnostics(server: _Server, params: types.DidChangeTextDocumentParams) -> None:
    uri = params.text_document.uri
    analysis = server.analysis(uri)
    version = server.workspace.get_text_document(uri).version
    diagnostics = [analysis.diagnostic(mistake) for mistake in analysis.mistakes]
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, diagnostics, version))


@_server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions([types.CodeActionKind.QuickFix]))
def _code_actions(server: _Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    uri = params.text_document.uri
    analysis = server.analysis(uri)
    actions = []
    for mistake in analysis.mistakes:
        diagnostic = analysis.diagnostic(mistake)
        is_selected = diagnostic.range.start <= params.range.end and params.range.start <= diagnostic.range.end
        if not is_selected or mistake.code != mistakes.PRINT:
            continue
        if fix := print_fix.fix_for(analysis.document, analysis.names, mistake):
            change = types.WorkspaceEdit({uri: fix.edits})
            kind = types.CodeActionKind.QuickFix
            actions.append(types.CodeAction(fix.title, kind, [diagnostic], is_preferred=True, edit=change))
    return actions


@_server.feature(types.TEXT_DOCUMENT_INLINE_VALUE)
def _inline_values(server: _Server, params: types.InlineValueParams) -> list[inline_values.InlineValue]:
    document, notes = server.document_and_run_map(params.text_document.uri)
    return list(inline_values.inline_values(document, notes, params.context.stopped_location, params.range))


@_server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
def _inlay_hints(server: _Server, params: types.InlayHintParams) -> list[types.InlayHint]:
    document, notes = server.document_and_run_map(params.text_document.uri)
    kinds = (last_run.type_hints, last_run.output_hints, last_run.time_hints)
    return [hint for hints in kinds for hint in hints(document, notes, params.range)]


@_server.feature(types.TEXT_DOCUMENT_HOVER)
def _hover(server: _Server, params: types.HoverParams) -> types.Hover | None:
    document, notes = server.document_and_run_map(params.text_document.uri)
    return last_run.hover(document, notes, params.position)


@_server.feature(types.TEXT_DOCUMENT_CODE_LENS)
def _code_lenses(server: _Server, params: types.CodeLensParams) -> list[types.CodeLens]:
    document, notes = server.document_and_run_map(params.text_document.uri)
    return list(last_run.code_lenses(document, notes))

"""`tilec lsp`."""

from __future__ import annotations

import click

import tilec


@click.command("lsp")
@click.option("--stdio", is_flag=True, expose_value=False, hidden=True)  # many editors add it
def lsp_command() -> None:
    """Serve an editor, by the Language Server Protocol on standard input and output."""
    try:
        from tilec.lsp.server import serve
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("pygls", "lsprotocol"):
            raise
        hint = "install the extra `lsp`: in tilec's folder, `pip install '.[lsp]'`"
        raise tilec.Error("the language server needs pygls 2 or later", hint=hint) from None
    serve()

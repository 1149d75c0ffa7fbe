"""Pygments finds this by an entry point, for `.tile` files and for the language `tile`."""

from __future__ import annotations

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text, Whitespace

from tilec import dtypes
from tilec.frontend.library import BUILTINS
from tilec.highlighting.words import ACCESS, DEFINING, HARD_KEYWORDS, LITERALS, NUMBER, OPERATOR, SOFT_KEYWORD


class TileLexer(RegexLexer):
    name = "Tile"
    aliases = ["tile", "tilec"]
    filenames = ["*.tile"]
    tokens = {
        "root": [
            (
                rf"^([ \t]*)({'|'.join(DEFINING)})([ \t]+)(\w+)(?=[ \t]*[(\[])",
                bygroups(Whitespace, Keyword, Whitespace, Name.Function),
            ),
            (rf"(?:^|(?<=[:;]))([ \t]*)({SOFT_KEYWORD})", bygroups(Whitespace, Keyword)),
            (r"\n|[^\S\n]+", Whitespace),
            (r"#.*", Comment.Single),
            (r"""[rR]?("{3}|'{3})(?:\\[\s\S]|[^\\])*?\1""", String.Doc),
            (r"""[rR]?(["'])(?:\\[\s\S]|[^\\\n])*?\1""", String),
            (NUMBER, Number),
            (r"(\.)([^\W\d]\w*)", bygroups(Punctuation, Name.Attribute)),
            (ACCESS, Keyword),
            (words(HARD_KEYWORDS, suffix=r"\b"), Keyword),
            (words(LITERALS, suffix=r"\b"), Keyword.Constant),
            (words(list(dtypes.BY_NAME), suffix=r"\b"), Keyword.Type),
            (words(list(BUILTINS), suffix=r"\b"), Name.Builtin),
            (r"\w+", Name),
            (OPERATOR, Operator),
            (r"[()\[\],:;.]", Punctuation),
            (r"\\", Text),
        ]
    }

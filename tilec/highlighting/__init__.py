"""Colours for .tile source: a Pygments lexer and a TextMate grammar, both from the language's own words."""

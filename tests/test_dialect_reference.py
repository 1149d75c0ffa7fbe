from tests.dialect_reference import COMMAND, PAGE, page


def test_the_reference_is_what_the_docstrings_say():
    """Making it also fails on an operation, a type or an attribute that has no docstring."""
    assert PAGE.read_text(encoding="utf-8") == page(), f"docs/{PAGE.name} is stale: run `{COMMAND}`"

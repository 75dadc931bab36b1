"""Patterns for the parts of a C++ source that hold no code."""

import re

BOM = b"\xef\xbb\xbf"
COMMENT = rb"//(?:\\\r?\n|[^\r\n])*|/\*(?s:.*?)\*/"
RAW_STRING = rb'R"(?P<raw>\w*)\((?s:.*?)\)(?P=raw)"'
# A quote after a digit is a separator, as in 1'000.
LITERAL = RAW_STRING + rb"""|"(?:\\(?s:.)|[^"\\\n])*"|(?<![\da-fA-F])'(?:\\.|[^'\\\n])+'"""
# With its continued lines.
DIRECTIVE = rb"#[ \t]*(?P<word>\w*)(?P<text>(?:\\\r?\n|/\*(?s:.*?)\*/|.)*)"
# A preprocessor's line marker, with its number.
MARKER = re.compile(rb"^#(?:line)? (\d+).*\n?", re.MULTILINE)

"""Constraints in llama-cpp-python's form."""

import os
from typing import Any, Self

from pyllm import arguments, formats, samplers
from pyllm.errors import GrammarError, ModelFileError

JSON_GBNF = r"""
root    ::= object
object  ::= "{" blank (member ("," blank member)*)? "}"
member  ::= string blank ":" blank value blank
array   ::= "[" blank (value blank ("," blank value blank)*)? "]"
value   ::= "null" | "false" | "true" | number | string | array | object
number  ::= "-"? ("0" | [1-9] [0-9]{0,17}) ("." [0-9]{1,17})? ([Ee] [+-]? [0-9]{1,2})?
string  ::= ["] ([^\x00-\x1F"\\] | [\\] ([\\"/bfnrt] | "u" [0-9A-Fa-f]{4}))* ["]
blank   ::= [ \n\t]{0,20}
"""
"""Any JSON object."""


class LlamaGrammar:
    """A form that the text has to take. One that is invalid or cannot be enforced raises `GrammarError` at once."""

    def __init__(self, **constraint: Any) -> None:
        """`constraint` is an option of `pyllm.samplers.Grammar`."""
        self._sampler = samplers.Grammar(**constraint)

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        """From the source of a GBNF grammar."""
        return cls(grammar=grammar)

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> Self:
        """From a file with a GBNF grammar."""
        try:
            return cls.from_string(formats.read_text(arguments.file_path("a grammar", file)))
        except ModelFileError as error:
            raise GrammarError(f"cannot read the grammar: {error}") from None

    @classmethod
    def from_json_schema(cls, json_schema: Any, verbose: bool = True) -> Self:
        """From a JSON Schema, as text or as a dict."""
        return cls(json_schema=json_schema)

"""The words of JSON Schema and its dialects that describe a value, and rule none out."""

ANNOTATIONS = frozenset(
    {
        *("$schema", "$id", "id", "$anchor", "$defs", "definitions", "$comment", "title", "description", "default"),
        *("examples", "deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding"),
        *("discriminator", "example", "externalDocs", "nullable", "xml"),  # OpenAPI's.
        # Those of editors, form builders and Ajv.
        *("markdownDescription", "enumDescriptions", "markdownEnumDescriptions", "deprecationMessage"),
        *("enumNames", "enumTitles", "errorMessage"),
    }
)
_DESCRIPTIVE_FORMATS = ("binary", "double", "float", "int", "enum", "password", "path", "file-path", "directory-path")


def is_annotation(keyword: str, value: object) -> bool:
    if keyword == "format":
        return value in _DESCRIPTIVE_FORMATS
    return keyword in ANNOTATIONS or keyword.startswith("x-")

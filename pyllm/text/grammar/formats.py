"""The values of JSON Schema's `format` keyword, as regexes.

Each matches only valid texts, but not every valid one: it leaves out what parsers often reject (leap seconds, quoted
mailboxes), and has a greatest length, so that a model cannot go on for ever.
"""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"

_HOURS = r"T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_DURATION = rf"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_HOURS})?|{_HOURS}|#W)".replace("#", r"\d{1,5}")

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = "[0-9a-fA-F]{1,4}"
_GROUPS = ["", *(f"{_GROUP}(?::{_GROUP}){{0,{more}}}" for more in range(7))]
_IPV6 = "|".join([f"{_GROUP}(?::{_GROUP}){{7}}", *(f"(?:{_GROUPS[n]})?::(?:{_GROUPS[7 - n]})?" for n in range(8))])

# Two hyphens as a label's third and fourth characters would announce Punycode.
_LABEL = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,19}"
_HOST = rf"(?:{_LABEL}\.){{0,4}}[a-zA-Z](?:-?[a-zA-Z0-9]){{0,19}}"
_EMAIL = rf"[\w+-]{{1,20}}(?:\.[\w+-]{{1,20}}){{0,2}}@(?:{_LABEL}\.){{1,3}}[a-zA-Z]{{2,12}}"

_IN_PATH = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})"
_AFTER_HOST = rf"(?:[/?]{_IN_PATH}{{0,200}})?(?:#{_IN_PATH}{{0,50}})?"
_URI = (
    rf"[a-z][a-z0-9+.-]{{0,15}}://(?:{_HOST}|{_IPV4})(?::[1-5]?\d{{1,4}})?{_AFTER_HOST}"
    rf"|(?:urn|mailto|tel|data):[\w+]{_IN_PATH}{{0,200}}"
)


def _uuid(version: str, variant: str) -> str:
    return f"#{{8}}-#{{4}}-{version}#{{3}}-{variant}#{{3}}-#{{12}}".replace("#", "[0-9a-fA-F]")


STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": rf"{_URI}|/(?:\w{_IN_PATH}{{0,200}})?",
    "json-pointer": "(?:/(?:[^~/]|~[01]){0,50}){0,10}",
    "uuid": _uuid("#", "#"),
    # Pydantic's.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
}
STRING_FORMATS |= {
    # Each of these has the values of a narrower format among its own.
    **dict.fromkeys(("url", "iri"), _URI),
    "iri-reference": STRING_FORMATS["uri-reference"],
    "idn-email": _EMAIL,
    "idn-hostname": _HOST,
    # The bits that the padding leaves over are zero.
    **dict.fromkeys(
        ("base64", "byte"), "(?:#{4}){0,1000}(?:#[AQgw]==|##[AEIMQUYcgkosw048]=)?".replace("#", "[A-Za-z0-9+/]")
    ),
}

UNENFORCEABLE_FORMATS = frozenset({"regex", "relative-json-pointer", "uri-template"})
"""The rest of those that validators know."""

INTEGER_FORMATS = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    "uint": (0, 2**64 - 1),
}

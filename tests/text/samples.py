"""Texts on which tokenizers tend to disagree."""

PROSE_AND_CODE = [
    "Hello, world! It's a test: we'll see what THEY'VE done, and she'D say 'tis O'Neill's.",
    "  two leading,   three inside,    four, and a trailing one ",
    "tabs\t\tand\r\nWindows lines\r\n\r\n\n\n  \n indented\n\t\n" + " " * 37 + "far\n \n x",
    "1 22 333 4444 55555 666666 7777777 3.14159 1,000,000 -0.5 2024-12-25",
    "def area(radius_1: float) -> float:\n    return math.pi * radius_1 ** 2  # m^2\n\n\nprint(f'{area(2)!r}')",
    "if (a <= b && c != d) { p->q[i++] |= ~mask; } /* done */\n// next\n/usr/bin/env;\n/opt `ls` $HOME a+b=c",
    '<a href="https://example.org/a_b?x=1&y=2">link</a>\n\n{"key": [1, null], "é": true}...!!!\n\n?',
    "Größe, naïve café, İstanbul'da, Việt Nam, ¿qué tal? «Привет, мир!» — Ελληνικά…",
    "今天天气很好，我们去公园。日本語のテキスト、カタカナとひらがな。中文mixed한국어 문장입니다！（全角）ㄅㄆ",
    "مرحبا بالعالم، كيف الحال؟ שלום עולם. می\u200cخواهم [\u200cx <\u200cy",
    "🦙 emoji 👩\u200d👩\u200d👧 🇫🇷✅ ©®™ €5 ±3° a\u00a0b \x01\x7f",
    "<sentinel:12> IMGIMGABZ snake_case kebab-case pneumonoultra",
]

COMBINING_MARKS = "नमस्ते दुनिया, हिन्दी भाषा। สวัสดีชาวโลก বাংলা مَرْحَبًا cafe\u0301s a\u0308\u0323b !\u0301"
ASCII_CASE_CHANGES = "getElementById XMLHttpRequest iPhone McDonald's"
OTHER_CASE_CHANGES = "приветМир ÉCOLEÉté größerÄrger"
UNUSUAL_NUMBERS = "at  12  ½ x² Ⅷ 1234abc 98765_x ٠١٢٣٤ १२३४५ １２３４ ①②③④"
UNUSUAL_BLANKS = "b\u2003\u2003c\u3000d\u2028e"

EVERYTHING = [*PROSE_AND_CODE, COMBINING_MARKS, ASCII_CASE_CHANGES, OTHER_CASE_CHANGES, UNUSUAL_NUMBERS, UNUSUAL_BLANKS]

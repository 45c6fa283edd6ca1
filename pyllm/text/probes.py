"""Texts on which to compare two tokenizers."""

import random
import string

from pyllm.text.vocabulary import Vocabulary

_SAMPLED_TOKENS, _TOKENS_IN_A_TEXT = 3000, 10

# Each is there for a rule in which pre-tokenizers or normalizers differ.
TEXTS = (
    "The harbour was quiet. Nobody stirred, not even Jo!",
    "I'm sure you'd say it's theirs; WE'LL see what THEY'RE up to, 'til Ma'am won't.",
    "'standard' o'dell she'sure rock'n'roll",
    "parseHTTPHeader eBay MacArthur snake_case_name well-known",
    "мойДом ÉTÉÉté straßeÖl",
    "7 42 512 8192 65536 1048576 123456789012",
    "3.25 1,250,000 -17 1999-12-31 v2x 90s 12:30",
    "in   12  or\t3 x³ ¾ Ⅻ ٣٤٥٦ ४५६७ ５６７８",
    " one space before",
    "   three before,  two inside,     five, and two after  ",
    "wide" + " " * 41 + "gap ",
    "first\nsecond\n\nthird\n\n\n    indented\n \n\t\ttabs\n",
    "dos\r\nlines\r\n\r\n end.\r\n",
    "stop.\n\nGo!\n/path;\n// note\n}\n\n\n",
    "for (i = 0; i <= n; ++i) { s += a[i] ^ ~b->c | `d` * $e; }",
    '<p class="a">x &amp; y</p> {"k": [null]} https://example.org/?q=a+b#top .NET @home',
    string.punctuation + " ... ?! -- (a) [b]",
    "«Добрый день», — είπε… ¡Sí! “Æsir” Çağrı Nguyễn",
    "re\u0301sume\u0301 A\u030a !\u0300",
    "किताबें पढ़ो। น้ำแข็ง كِتَاب، جديد؟",
    "我们明天见，好吗？東京へ行きます。コーヒー、한글 읽기 abc漢字def123",
    "ﬂight Ｆｕｌｌ ™ ㎏ №5 €9 ±2°",
    "🙂🙂 ok👍🏽 👨\u200d🍳 a\u200cb [\u200cc",
    "a\u00a0b\u2009c\u3000\u3000d",
)


def texts_from(vocabulary: Vocabulary) -> list[str]:
    """Ordinary tokens of a vocabulary, strung together. They reach the merges that fixed texts would miss."""
    ids = [token_id for token_id in range(len(vocabulary.pieces)) if token_id not in vocabulary.added]
    sample = random.Random(0).sample(ids, min(len(ids), _SAMPLED_TOKENS))
    words = [vocabulary.spelling(vocabulary.pieces[token_id]).decode(errors="ignore") for token_id in sample]
    words = [word for word in words if word.isprintable()]
    return ["".join(words[start : start + _TOKENS_IN_A_TEXT]) for start in range(0, len(words), _TOKENS_IN_A_TEXT)]

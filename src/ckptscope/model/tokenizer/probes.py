"""Texts on which tokenizers are apt to differ.

A wrong pre-tokenizer shows in few ordinary sentences, so each of these aims at one of its rules.
"""

PROBES = (
    # Words, case and contractions
    "Hello world",
    "The quick brown fox jumps over the lazy dog.",
    "HELLO WORLD, McDonald's iPhone and HTTPServerError in camelCaseNames",
    "I'm sure he's right; they'll say we've won, you're late, I'd go, don't.",
    "I'M SURE HE'S RIGHT; THEY'LL SAY WE'VE WON. It’s 'quoted', rock'n'roll",
    "antidisestablishmentarianism tokenization unbelievably pneumonoultramicroscopic",
    # White space
    "",
    " ",
    "  ",
    " leading space",
    "trailing space ",
    "two  spaces,   three,    four,        eight",
    " " * 33 + "x",
    "\ttab\t\ttabs \t mixed",
    "line\nline\n\nparagraph\n\n\nend\n",
    "space before \n and after\n \n  \n\tend",
    "windows\r\nlines\r\n\r\nend",
    "no\u00a0break, wide\u3000space, zero\u200bwidth",
    # Digits
    "1 12 123 1234 12345 123456 1234567 1234567890",
    "3.14159, 1,000,000, -42, 1e-5, 50%, $9.99, 0x1F",
    "on 2024-01-31 at 12:30, GPT4 met b2b in room 101a",
    "aligned   1\n        22\n  333\t\t4",
    "x² + ½ = ③, ٣٤٥, １２３",
    # Punctuation and code
    "Wait... what?! No -- really (yes) [no] {maybe}; a/b, a\\b, a|b, ~a, ^b, `c`",
    "end.\nNext:\n\n- item\n* item!\n/path\n",
    'def f(x, y=2):\n    """Add."""\n    if x >= y:\n        return x**2 + y_1\n',
    "for (int i = 0; i < n; ++i) { a[i] <<= 1; } // done\n/* c */ x->y::z != $v",
    '{"key": [1, 2.5, null], "url": "https://example.com/a_b?q=1&r=2#top"}',
    '<div class="a">me@example.com #tag @user</div> ====== ------ ______',
    # Accents and other scripts
    "café naïve Ångström ÉCOLE Straße ¿qué? İstanbul œuvre",
    "cafe\u0301 nai\u0308ve, and the ligature ﬁ",
    "Tiếng Việt có dấu; Zażółć gęślą jaźń",
    "Привет, МИР! Καλημέρα κόσμε",
    "مرحبا بالعالم، שלום עולם",
    "नमस्ते दुनिया। สวัสดีชาวโลก",
    "你好，世界。我爱自然语言处理！ABC中文123",
    "こんにちは、カタカナと漢字。 안녕하세요 세계",
    # Emoji and symbols
    "😀 🚀🔥 👩‍👩‍👧 ❤️ 🇯🇵 ok✅",
    "“quotes” — dash… € £ © ™ → ≤ ∑ 𝔘",
)

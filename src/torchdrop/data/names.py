"""Lists the column names that say what a column is for, in the form that `name_key` returns."""

LABELS = ("label", "labels", "goldlabel")
CLASSES = ("category", "class", "intent", "topic", "sentiment", "finelabel", "isduplicate", "tags")
TARGETS = ("target", "score", "quality", "rating", "stars", "similarity", "y")
PAIRS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
)
TEXTS = ("text", "sentence")
HEADINGS = ("subject", "title", "headline", "summary")
BODIES = ("text", "body", "description", "content", "message", "abstract", "review")
IDS = ("id", "idx", "index", "unnamed:0", "indexlevel0")
INPUTS = (*TEXTS, *(name for pair in PAIRS for name in pair))
KNOWN = frozenset((*LABELS, *CLASSES, *TARGETS, *IDS, *INPUTS))

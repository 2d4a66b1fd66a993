def matches_gold(completions, gold, **others):
    return [float(text.strip() == wanted) for text, wanted in zip(completions, gold, strict=True)]

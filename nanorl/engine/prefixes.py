"""What a batch's prompts start with, as a tree. The cache reads each prefix once, and keeps it while a row uses it.

A typical tree has the system prompt at its root, and each group's prompt as a leaf.
"""

import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from nanorl.engine.decode_attention import PAGE
from nanorl.engine.paged_cache import PagedCache, Text, Unread, pages_for

Tokens = tuple[int, ...]
# Each level of the tree takes a pass of the model. That takes as long as reading this many tokens.
TOKENS_OF_A_PASS, TOKENS_OF_A_GPU_PASS = 64, 4096


@dataclass(eq=False)
class Prefix:
    tokens: Tokens  # from the start of the text
    parent: "Prefix | None" = None
    users: int = 0  # the rows in flight that start with it. While there are any, `text` has pages.
    text: Text = field(default_factory=Text)

    def lineage(self) -> Iterator["Prefix"]:
        """Itself, its parent, and so on."""
        prefix: Prefix | None = self
        while prefix:
            yield prefix
            prefix = prefix.parent

    def pages_needed(self, length: int) -> int:
        """At most, for one more row that starts with it and has this `length`."""
        cached = max((len(each.tokens) for each in self.lineage() if each.users), default=0)
        unfinished_pages = sum(not each.users for each in self.lineage())
        return pages_for(length) - cached // PAGE + unfinished_pages

    def branch(self) -> Text:
        """A new text with its full pages. `cache.copy` gives it the rest, once this prefix has been read."""
        full = len(self.tokens) // PAGE
        return Text(self.text.pages[:full], borrowed=full)

    def hold(self, cache: PagedCache) -> None:
        for prefix in reversed(list(self.lineage())):
            if not prefix.users:
                prefix.text = prefix.parent.branch() if prefix.parent else Text()
                cache.grow(prefix.text, len(prefix.tokens))
            prefix.users += 1

    def release(self, cache: PagedCache) -> None:
        for prefix in self.lineage():
            prefix.users -= 1
            if not prefix.users:
                cache.release(prefix.text)


def tree(prompts: Iterable[Tokens], least_saved: int) -> dict[Tokens, Prefix]:
    """Each prompt's leaf. What several have in common is a prefix if that saves at least `least_saved` tokens."""
    leaves = {}
    branches: list[tuple[list[Tokens], Prefix | None]] = [(sorted(set(prompts)), None)]
    while branches:
        texts, parent = branches.pop()
        if len(texts) == 1:
            leaves[texts[0]] = Prefix(texts[0], parent)
            continue
        common = len(os.path.commonprefix([texts[0], texts[-1]]))
        if (common - len(parent.tokens if parent else ())) * (len(texts) - 1) >= least_saved:
            parent = Prefix(texts[0][:common], parent)
        next_token = operator.itemgetter(slice(common, common + 1))
        branches += [(list(same), parent) for _, same in itertools.groupby(texts, next_token)]
    return leaves


def read(cache: PagedCache, leaves: Iterable[Prefix]) -> None:
    """Fill the cache for these prefixes, which are held. Each is read after its parent, from where that one ends."""
    lineages = [reversed(list(leaf.lineage())) for leaf in dict.fromkeys(leaves)]
    for level in itertools.zip_longest(*lineages):
        new = [prefix for prefix in dict.fromkeys(level) if prefix and prefix.text.length < len(prefix.tokens)]
        cache.copy([(prefix.parent.text, prefix.text) for prefix in new if prefix.parent])
        unread = [Unread(prefix.text, prefix.tokens[prefix.text.length :]) for prefix in new]
        cache.read([each for each in unread if each.tokens])

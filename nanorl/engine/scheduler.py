"""`sampler.take_turns` for real models. It gives the same episodes, with less waiting and in bounded memory.

- At most `max_rows` rows are in flight. A finished row frees its pages of the cache at once, and waiting rows move in.
- If the cache is full, the newest row gives its pages back and waits. Later, its text is read again in one pass.
- A prefix that rows share, such as a system prompt, is read once: see prefixes.py.
- On a CPU, rows with the same text so far are *twins*. They share one decode step, and each draws its own token.
- A row keeps its pages from turn to turn. An observation enters the cache in one pass.
- A slow environment steps in a thread, while the other rows go on.
- Each choice's entropy is recorded, so that a tied group needs no pass in the trainer at all.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch

from nanorl.drawing import Row, Sampling
from nanorl.engine import decoder, paged_cache, prefixes
from nanorl.engine.paged_cache import PagedCache, Text, Unread
from nanorl.engine.prefixes import Prefix
from nanorl.engine.self_check import SHORT_ROW, SMALL_WIDTH
from nanorl.env import Step
from nanorl.families.gpt2 import PositionEmbedding
from nanorl.model import Transformer
from nanorl.support import signals

_LONGEST_PLAIN = 256  # new tokens. The plain loop cannot stop half-way for a Ctrl-C, so it only gets quick work.
_SPARE_PAGES = 8  # if pages may run out, a new row moves in only while each of the others can grow by this many


def is_needed(model: Transformer, rows: list[Row], sampling: Sampling) -> bool:
    """The plain loop is as good for a small model on a CPU, if all rows fit and nothing has to be waited for."""
    if not rows:
        return False
    is_small = model.norm.weight.is_cpu and model.arch.width < SMALL_WIDTH and len(rows) <= sampling.max_rows
    must_wait = any(row.env.slow for row in rows)
    is_long = sampling.max_new_tokens > _LONGEST_PLAIN or any(len(row.episode.prompt) > SHORT_ROW for row in rows)
    return not is_small or is_long or must_wait or sampling.on_token is not None


def play(model: Transformer, rows: list[Row], sampling: Sampling) -> None:
    if isinstance(model.position_embedding, PositionEmbedding):  # in a CUDA graph, it cannot check for itself
        model.position_embedding.must_hold(max(len(row.episode.prompt) + row.tokens_left(sampling) for row in rows) - 1)
    starts = [tuple(row.episode.prompt[:-1]) for row in rows]  # each row decodes its prompt's last token itself
    is_cpu = model.norm.weight.is_cpu
    leaves = prefixes.tree(starts, prefixes.TOKENS_OF_A_PASS if is_cpu else prefixes.TOKENS_OF_A_GPU_PASS)
    flights = [_Flight(row, leaves[start]) for row, start in zip(rows, starts, strict=True)]
    # The pages that the longest rows would need at the length limit, for as many rows as can be in flight.
    new_tokens = sampling.max_new_tokens + decoder.run_ahead(model)
    needs = sorted(flight.prefix.pages_needed(flight.length + new_tokens) for flight in flights)[-sampling.max_rows :]
    threads = ThreadPoolExecutor(sampling.workers)
    try:
        with paged_cache.allocated(model, least=max(needs), most=sum(needs), rows=len(needs)) as cache:
            _Scheduler(model, cache, needs, sampling, threads).run(flights)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


class _Flight:
    """A row, with what the scheduler knows about it."""

    def __init__(self, row: Row, prefix: Prefix) -> None:
        self.row = row
        self.episode = row.episode
        self.prefix = prefix
        self.text = Text()  # it falls behind while an older twin's text serves both
        self.pending: Future[Step] | None = None  # its environment's answer
        self._uniform: list[float] = []  # random numbers that were made for tokens which were then dropped

    @property
    def length(self) -> int:
        return len(self.episode.prompt) + len(self.episode.completion)

    @property
    def newest_token(self) -> int:
        """It is not in the cache yet: the next decode step puts it there."""
        return (self.episode.completion or self.episode.prompt)[-1]

    @property
    def content(self) -> tuple[object, ...]:
        """Equal for twins."""
        return self.prefix, self.episode.prompt[-1], *self.episode.completion

    def uniform(self, count: int) -> list[float]:
        """Random numbers for its next choices. As in the plain loop, the n-th choice gets the n-th number."""
        made = self.episode.action_count
        while len(self._uniform) < made + count:
            self._uniform.append(1 - self.row.random.random())
        return self._uniform[made : made + count]

    def receive(self, step: Step, sampling: Sampling) -> None:
        self.pending = None
        self.row.end_turn(step)
        if not self.row.done:
            self.episode.append_observation(list(step.observation[: self.row.tokens_left(sampling)]))


class _Scheduler:
    def __init__(
        self, model: Transformer, cache: PagedCache, needs: list[int], sampling: Sampling, threads: ThreadPoolExecutor
    ) -> None:
        self.cache = cache
        self.decoder = decoder.Decoder(model, cache, sampling)
        self.run_ahead = decoder.run_ahead(model)
        self.steps = self.run_ahead  # of the next round: fewer while every turn is short
        self.columns = 1 << max(needs).bit_length()  # of the page table. A round number lets batches share CUDA graphs.
        self.spare_pages = _SPARE_PAGES if len(cache.free) < sum(needs) else 0
        self.sampling = sampling
        self.threads = threads
        self.waiting: deque[_Flight] = deque()
        self.live: list[_Flight] = []  # those that have pages, from the oldest to the newest

    def run(self, flights: list[_Flight]) -> None:
        self.waiting.extend(flights)
        while self.waiting or self.live:
            signals.stop_if_asked()  # sampling changes nothing, so it may stop anywhere
            with self._keeping_the_next_rows_prefix():
                self._retire()
                self._grow()
                self._admit()
            teams = self._twins([flight for flight in self.live if not flight.pending])
            if teams:
                self._read_new_text([team[0] for team in teams])
                self._decode(teams)
                self._part(teams)
            else:  # nobody can go on until some environment has answered
                wait([flight.pending for flight in self.live if flight.pending], return_when=FIRST_COMPLETED)
            self._receive_answers()

    @contextmanager
    def _keeping_the_next_rows_prefix(self) -> Iterator[None]:
        """If all the rows in flight end together, their system prompt must not go with them."""
        lineage = self.waiting[0].prefix.lineage() if self.waiting else ()
        cached = next((prefix for prefix in lineage if prefix.users), None)
        if cached:
            cached.hold(self.cache)
        yield
        if cached:
            cached.release(self.cache)

    def _grow(self) -> None:
        """Give every row the pages for its next tokens. The cache holds any one row, so the oldest always goes on."""
        index = 0
        while index < len(self.live):
            flight = self.live[index]
            length = flight.length - 1 + self.run_ahead
            if flight.text.pages_short_of(length) <= len(self.cache.free):
                self.cache.grow(flight.text, length)
                index += 1
            else:
                newest = self.live.pop()
                self._release(newest)
                self.waiting.appendleft(newest)

    def _admit(self) -> None:
        admitted = []
        while self.waiting and len(self.live) < self.sampling.max_rows:
            flight = self.waiting[0]
            length = flight.length - 1 + self.run_ahead
            if flight.prefix.pages_needed(length) + self.spare_pages * len(self.live) > len(self.cache.free):
                break
            flight.prefix.hold(self.cache)
            flight.text = flight.prefix.branch()
            self.cache.grow(flight.text, length)
            admitted.append(flight)
            self.live.append(self.waiting.popleft())
        prefixes.read(self.cache, [flight.prefix for flight in admitted])
        self.cache.copy([(flight.prefix.text, flight.text) for flight in admitted])

    def _release(self, flight: _Flight) -> None:
        self.cache.release(flight.text)
        flight.prefix.release(self.cache)

    def _twins(self, flights: list[_Flight]) -> list[list[_Flight]]:
        """Each team has the oldest of its rows first. A GPU gains nothing by fewer rows, and runs steps ahead."""
        teams: dict[object, list[_Flight]] = {}
        for flight in flights:
            teams.setdefault(flight.content if self.decoder.takes_twins else flight, []).append(flight)
        return list(teams.values())

    def _part(self, teams: list[list[_Flight]]) -> None:
        """A row that cannot follow its team's first any longer gets its own copy of the text that they had."""
        parting = []
        for first, *others in teams:
            leads_on = others and not first.pending and not self._is_over(first)
            for flight in others:
                follows = leads_on and not flight.pending and flight.content == first.content
                if not follows and not self._is_over(flight):
                    parting.append((first.text, flight.text))
        self.cache.copy(parting)

    def _read_new_text(self, flights: list[_Flight]) -> None:
        unread = []
        for flight in flights:
            if flight.text.length < flight.length - 1:
                tokens = flight.episode.prompt + flight.episode.completion
                unread.append(Unread(flight.text, tokens[flight.text.length : -1]))
        self.cache.read(unread)

    def _decode(self, teams: list[list[_Flight]]) -> None:
        teams = [teams[index] for index in self.cache.states.seat([team[0].text.state for team in teams])]
        firsts, flights = [team[0] for team in teams], [flight for team in teams for flight in team]
        count = min(self.steps, max(flight.row.tokens_left(self.sampling) for flight in flights))
        table = self.cache.page_table([flight.text for flight in firsts], self.columns)
        tokens, positions = table.new_tensor([(flight.newest_token, flight.text.length) for flight in firsts]).T
        uniform = torch.tensor([flight.uniform(count) for flight in flights], device=table.device)
        drawn = self.decoder.steps(tokens, positions, table, uniform, [len(team) for team in teams])
        for flight in flights:  # while a GPU is busy, make the random numbers for the next round
            flight.uniform(2 * count)
        rows = zip(flights, *(each.tolist() for each in drawn), strict=True)  # [rows, count] each
        kept = {row[0]: self._record(*row) for row in rows}
        for flight in firsts:
            flight.text.length += kept[flight]
        is_mid_turn = any(flight.row.action and not flight.row.turn_ended for flight in flights)
        self.steps = min(2 * count, self.run_ahead) if is_mid_turn else max(kept.values())

    def _record(self, flight: _Flight, tokens: list[int], logps: list[float], entropies: list[float]) -> int:
        """What was drawn after the end of a turn, or beyond the limit, is dropped. Returns how many tokens are kept."""
        row, on_token = flight.row, self.sampling.on_token
        left, kept = row.tokens_left(self.sampling), 0
        for token, logp, entropy in zip(tokens, logps, entropies, strict=True):
            row.act(token, logp)
            row.episode.entropy.append(entropy)
            kept += 1
            turn_ended = row.turn_ended
            if turn_ended:
                self._step_environment(flight)
            if on_token:
                on_token(row.episode)
            if turn_ended or kept >= left:
                break
        return kept

    def _step_environment(self, flight: _Flight) -> None:
        env, action = flight.row.env, flight.row.action
        if env.slow:
            flight.pending = self.threads.submit(env.step, action)
        else:
            flight.receive(env.step(action), self.sampling)

    def _receive_answers(self) -> None:
        for flight in self.live:
            if flight.pending and flight.pending.done():
                flight.receive(flight.pending.result(), self.sampling)
                if self.sampling.on_token:
                    self.sampling.on_token(flight.episode)

    def _is_over(self, flight: _Flight) -> bool:
        """A row that waits stays even at the length limit, since the answer says whether its episode finished."""
        return not flight.pending and (flight.row.done or flight.row.tokens_left(self.sampling) <= 0)

    def _retire(self) -> None:
        staying = []
        for flight in self.live:
            if self._is_over(flight):
                self._release(flight)
            else:
                staying.append(flight)
        self.live = staying

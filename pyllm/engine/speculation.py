"""Decides how many guesses each request adds to a step."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator

from pyllm.engine.drafts import Drafter, DraftSource
from pyllm.engine.pace import Pace
from pyllm.engine.runner import Runner
from pyllm.engine.seat import Seat
from pyllm.engine.work import Work
from pyllm.errors import Error


def add_drafts(works: dict[Seat, Work], runner: Runner, pace: Pace) -> None:
    """Guesses only take the room that is left in one batch, because only the latest batch can be taken back."""
    offers = {seat: offer for seat, work in works.items() if (offer := _offer(seat, work, runner))}
    if not offers or not pace.is_known:
        return
    tokens, outputs = sum(len(work.tokens) for work in works.values()), sum(work.wanted for work in works.values())
    room = min(runner.settings.batch_size - tokens, runner.sampled_rows - outputs)
    counts = _worthwhile(list(offers.values()), tokens, room, pace)
    by_source: defaultdict[DraftSource, dict[Drafter, int]] = defaultdict(dict)
    for offer, count in counts.items():
        by_source[offer.source][offer.drafter] = count
    drafts = {drafter: draft for source, own in by_source.items() for drafter, draft in source.guess(own).items()}
    for seat, offer in offers.items():
        if draft := drafts.get(offer.drafter):
            works[seat] = seat.request.with_draft(works[seat], draft)


class _Offer:
    def __init__(self, source: DraftSource, drafter: Drafter, most: int) -> None:
        self.source, self.drafter = source, drafter
        self.seconds = source.seconds_per_token(drafter)
        self._chances: Iterator[float] = drafter.chances()
        self._left = most

    def next_chance(self) -> float:
        self._left -= 1
        return next(self._chances, 0) if self._left >= 0 else 0


def _offer(seat: Seat, work: Work, runner: Runner) -> _Offer | None:
    request = seat.request
    if not (source := request.settings.draft) or not request.generated or not work.wanted or work.marks:
        return None
    if seat.drafter is None:
        try:
            seat.drafter = source.drafter(request, runner)
        except Error as error:
            request.fail(error)
    if seat.drafter is None:
        return None
    in_context = runner.settings.n_ctx - len(work.sequence) - len(work.tokens)
    most = min(request.settings.draft_tokens, request.limit - len(request.tokens) - 1, in_context)
    return _Offer(source, seat.drafter, most)


def _worthwhile(offers: list[_Offer], tokens: int, room: int, pace: Pace) -> Counter[_Offer]:
    """Takes the guess that promises most for its time, for as long as that raises the step's tokens per second."""
    counts: Counter[_Offer] = Counter()
    expected, seconds = float(tokens), pace.seconds(tokens)

    def candidate(number: int, so_far: float) -> tuple[float, int, float]:
        chance = so_far * offers[number].next_chance()
        return -chance / (pace.seconds_per_token + offers[number].seconds), number, chance

    heap = sorted(candidate(number, 1) for number in range(len(offers)))
    for _ in range(room):
        negated_rate, number, chance = heap[0]
        if -negated_rate <= expected / seconds:
            break
        counts[offers[number]] += 1
        expected += chance
        seconds += pace.seconds_per_token + offers[number].seconds
        heapq.heapreplace(heap, candidate(number, chance))
    return counts

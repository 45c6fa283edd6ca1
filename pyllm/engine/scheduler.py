"""Decides what each step computes: who runs, what they share, and who gives way when memory is short."""

import contextlib
import time
from collections import deque

from pyllm._runtime import Sequence
from pyllm.engine.activity import Activity, Tally
from pyllm.engine.job import Job
from pyllm.engine.options import Batching
from pyllm.engine.pace import Pace
from pyllm.engine.prefixes import Prefixes
from pyllm.engine.request import Request
from pyllm.engine.runner import Runner
from pyllm.engine.seat import Seat
from pyllm.engine.speculation import add_drafts
from pyllm.engine.work import Work
from pyllm.errors import CancelledError, ContextFullError, Error, OutOfMemoryError

# Some devices idle at the start and the end of a turn. With this many batches, that is less than a ninth of it.
_BATCHES_FOR_EACH_DEVICE = 8
# Fewer tokens are sooner read twice than waited for, unless they are the whole prompt.
_WORTH_WAITING_FOR = 32


class Scheduler:
    """Any thread may `submit`, and one at a time may `step`.

    Ctrl-C can strike at any call. So a request joins its next place before it leaves its last.
    """

    def __init__(self, runner: Runner, batching: Batching) -> None:
        self._runner, self._parallel = runner, batching.parallel
        self._prefixes, self._pace = Prefixes(runner, batching.prefix_bytes), Pace()
        self._jobs: deque[Job] = deque()
        self._waiting: deque[Request] = deque()
        self._seats: dict[Request, Seat] = {}  # The oldest is first.
        self._prompts = self._decoding = Tally()
        # These three give way to a lack of memory, and recover as requests end.
        self._capacity = self._parallel
        self._is_frugal = False
        self._most_tokens: int | None = None

    @property
    def is_idle(self) -> bool:
        return not self._jobs and all(request.is_over for request in (*self._waiting, *self._seats))

    def activity(self) -> Activity:
        """Any thread may ask, so it works on copies."""
        running = sum(not request.is_over for request in list(self._seats))
        waiting = sum(not request.is_over for request in list(self._waiting))
        waiting += sum(job.unmade for job in list(self._jobs))
        cache_bytes = self._runner.cache.used_bytes, self._runner.settings.cache_bytes
        return Activity(self._prompts, self._decoding, running, waiting, *cache_bytes)

    def submit(self, job: Job) -> None:
        self._jobs.append(job)

    def prefixes(self) -> Prefixes:
        """With those of the requests that have just ended. Only the one who may `step` may use them."""
        self._settle()
        return self._prefixes

    def step(self) -> None:
        self._settle()
        self._admit()
        works: dict[Seat, Work] = {}
        try:
            self._begin_sequences()
            works = self._fill_batch()
            started = time.perf_counter()
            self._sample(works)
        except (ContextFullError, OutOfMemoryError) as error:
            self._make_room(error, list(works.values()))
            if isinstance(error, OutOfMemoryError):
                self._runner.cache.trim()
            return
        seconds_per_token = self._note_time(list(works.values()), time.perf_counter() - started)
        for seat, work in works.items():
            generated, seconds = seat.request.generated, len(work.tokens) * seconds_per_token
            if work.snapshots:
                self._hand_out(seat, work.snapshots)
            if work.wanted:
                _advance(seat.request, work)
            if generated:
                self._decoding = self._decoding.plus(seat.request.generated - generated, seconds)
            else:
                self._prompts = self._prompts.plus(len(work.tokens), seconds)

    def close(self) -> None:
        """A traceback may hold on to this."""
        while self._seats:
            self._seats.popitem()[1].leave()
        self._prefixes.clear()
        self._jobs.clear()
        self._waiting.clear()

    def _sample(self, works: dict[Seat, Work]) -> None:
        if self._runner.observer:
            self._runner.sample(list(works.values()), {seat.sequence: seat.request.index for seat in works})
        else:
            self._runner.sample(list(works.values()))

    def _settle(self) -> None:
        for seat in self._seats.values():
            seat.settle()
        self._retire()

    def _retire(self) -> None:
        for request in [request for request in self._seats if request.is_over]:
            seat = self._seats.pop(request)
            seat.settle()
            if request.is_shareable:
                with contextlib.suppress(OutOfMemoryError):  # A prefix only saves time.
                    self._prefixes.add(request.key(len(seat.sequence)), seat.sequence)
            seat.leave()
            self._capacity, self._is_frugal, self._most_tokens = min(self._capacity + 1, self._parallel), False, None

    def _admit(self) -> None:
        while self._waiting and self._waiting[0].is_over:
            self._waiting.popleft()
        if not self._waiting:  # Nobody is left who lacked room.
            self._capacity = self._parallel
        while len(self._seats) < self._capacity and (self._waiting or self._jobs):
            if not self._waiting:
                self._call_up(self._jobs[0])
                continue
            request = self._waiting[0]
            request.start()
            if not request.is_over:
                try:
                    self._seats[request] = Seat(request, self._runner)
                except OutOfMemoryError as error:
                    request.fail(error)
            self._waiting.popleft()

    def _call_up(self, job: Job) -> None:
        """Jobs take turns, so that a long list does not shut out other callers."""
        if job.unmade:
            try:
                self._waiting += [job.make_next()]
            except Error as error:
                job.end(job.made, error)
            job.made += 1
        if job.unmade:
            self._jobs.rotate(-1)
        else:
            self._jobs.popleft()

    def _begin_sequences(self) -> None:
        for seat in self._seats.values():
            if seat.has_begun or (seat.leader and self._will_reach(seat.leader, seat.awaited)):
                continue
            seat.leader = None
            if seat.request.source:
                self._encode(seat)
            else:
                self._share(seat)

    def _will_reach(self, leader: Seat, length: int) -> bool:
        return self._seats.get(leader.request) is leader and leader.position <= length and not self._is_frugal

    def _encode(self, seat: Seat) -> None:
        runner, request = self._runner, seat.request
        twin = next((each for each in self._seats.values() if each.has_begun and each.key.scope == request.scope), None)
        if twin:
            seat.begin(Sequence(runner.cache, twin.sequence, 0))
        elif runner.encoder and (source := request.source) and (adapters := request.job.adapters) is not None:
            work = Work(Sequence(runner.encoder.cache), source.tokens, 0, source.extras, adapters)
            seat.begin(runner.after_encoding(work, request.index))

    def _share(self, seat: Seat) -> None:
        """Starts from the longest beginning that is to be had, or waits for a longer one that is being read."""
        runner, request = self._runner, seat.request
        limit = min(request.first_wanted, runner.settings.n_ctx)
        key = request.key(limit)
        sequence, divergence = self._prefixes.find(key)
        if len(seat.sequence) > len(sequence):
            sequence = Sequence(runner.cache, seat.sequence)
        leader, awaited = None, 0
        for other in self._seats.values():
            if other.has_begun and not other.request.dropped and (common := key.common_length(other.key)):
                divergence = max(divergence, common)
                if (length := runner.reach(other.sequence, common)) > len(sequence):
                    sequence = Sequence(runner.cache, other.sequence, length)
                if other.position < common > awaited and runner.block == 1 and not self._is_frugal:
                    leader, awaited = other, common
        if leader and awaited - len(sequence) >= (1 if awaited == limit else _WORTH_WAITING_FOR):
            leader.marks.add(awaited)
            seat.leader, seat.awaited = leader, awaited
            return
        seat.begin(sequence)
        if runner.cache.forgets and runner.block == 1 and request.is_shareable and self._prefixes.is_on:
            seat.want_snapshots(divergence)

    def _hand_out(self, leader: Seat, snapshots: list[Sequence]) -> None:
        for snapshot in snapshots:
            with contextlib.suppress(OutOfMemoryError):  # Whoever gets none reads the tokens itself.
                if leader.request.is_shareable and self._runner.cache.forgets:
                    self._prefixes.add(leader.request.key(len(snapshot)), snapshot)
                for seat in self._seats.values():
                    if seat.leader is leader and seat.awaited == len(snapshot):
                        seat.sequence.swap(Sequence(self._runner.cache, snapshot))
            snapshot.clear()

    def _fill_batch(self) -> dict[Seat, Work]:
        seats = [seat for seat in self._seats.values() if seat.has_begun]
        oldest = next((seat for seat in seats if not seat.is_decoding), None)
        seats.sort(key=lambda seat: seat.request.rank(seat.position))
        works, room = {}, self._room(seats)
        # Short prompts go first, but a flood of them must not starve a longer one.
        reserved = min(oldest.request.rank(oldest.position), room // 2) if oldest else 0
        for seat in seats:
            reserved = 0 if seat is oldest else reserved
            own = room if seat.is_decoding else int(room - reserved)
            if own > 0 and (work := seat.work(own, with_marks=not self._is_frugal)):
                works[seat] = work
                room -= len(work.tokens)
        if not self._is_frugal:
            add_drafts(works, self._runner, self._pace)
        return works

    def _room(self, seats: list[Seat]) -> int:
        """The tokens in a turn. Its batches overlap across devices, so it has several unless a request is decoding."""
        runner, size = self._runner, self._runner.settings.batch_size
        if self._most_tokens:
            return self._most_tokens
        decoding = [seat for seat in seats if seat.is_decoding]
        if runner.block == 1 and any(seat.request.job.streams for seat in decoding):
            return min(len(decoding) + self._pace.prompt_room, size)
        if runner.device_count == 1:
            return size
        fewest = min((len(seat.request.tokens) - seat.position for seat in seats), default=0)
        return min(max(fewest, size), size * _BATCHES_FOR_EACH_DEVICE * runner.device_count)

    def _note_time(self, works: list[Work], seconds: float) -> float:
        """Returns the seconds for each token."""
        tokens = sum(len(work.tokens) for work in works)
        if tokens > sum(work.wanted for work in works):
            self._pace.note_prompt(tokens, seconds)
        elif tokens:
            self._pace.note_decoding(tokens, seconds)
        return seconds / max(tokens, 1)

    def _make_room(self, error: ContextFullError | OutOfMemoryError, works: list[Work]) -> None:
        """Gives up what costs least first. Only a request that does not fit alone has to end."""
        if self._prefixes.free_some():
            return
        newest, tokens = next(reversed(self._seats)), sum(len(work.tokens) for work in works)
        if not self._is_frugal and any(work.marks for work in works):
            self._is_frugal = True
        elif len(self._seats) > 1:
            self._waiting.appendleft(newest)
            self._seats.pop(newest).leave()
            self._capacity = len(self._seats)
        elif tokens > 1 and self._runner.cache.has_windows and self._runner.block == 1:
            self._most_tokens = tokens // 2  # A step holds its own pages beside the window's.
        elif newest.generated and isinstance(error, ContextFullError):
            newest.finish("length")
        else:
            self._seats[newest].sequence.clear()
            newest.fail(error)


def _advance(request: Request, work: Work) -> None:
    try:
        request.advance(work)
    except Error as error:
        request.fail(error)
    except BaseException:  # Such as Ctrl-C. The request may be another caller's, and is now half updated.
        request.fail(CancelledError("the generation was interrupted"))
        raise

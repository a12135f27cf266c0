"""Plays the records of `recording.py` by the rules of CUDA and NCCL, on a modelled machine.

    timeline = replay(records)                  # one record for each rank; raises `Mismatch` or `Deadlock`
    timeline.seconds
    timeline.hidden(lambda call: call.kind == "all_to_all")     # the share of their time that is behind compute
    timeline.sent(lambda call: call.kind == "all_to_all", across_nodes=True)    # bytes, of all ranks
    timeline.exposed().most_common(5)           # seconds that a device stood idle, by the caller that it waited for

gloo matches sends by their peer alone, and runs everything beside everything. The rules that it hides:

- The host runs ahead of its device, until it reads a value back or waits for the whole device.
- A call starts once the compute issued before it has ended, and so has the call before it on its communicator.
  A group is one communicator, which its batches of sends and receives use too. Single ones have one for each pair.
- A collective runs once all its ranks have started it, and a send once its receive has started. Calls match by their
  order on the communicator, and by nothing else. A batch ends when all its messages have.
- A wait holds up the compute stream, not the host.
- With `cold=True`: the first use of a communicator, and of each direction between two of its ranks, holds up the hosts
  until all of them are there.
- With `Machine(one_queue=True)`, as under CUDA_DEVICE_MAX_CONNECTIONS=1, nothing starts before an earlier call has.

Messages of different communicators do not slow each other, nor the compute beside them. To judge a wide model by the
record of one that is k times narrower, use `H100.widened(k)`.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from tests.support.recording import Call, Compute, Copy, Read, Synchronize, Wait

POINT_TO_POINT = ("send", "recv", "batch")


class Mismatch(AssertionError):
    pass


class Deadlock(AssertionError):
    pass


@dataclass(frozen=True)
class Machine:
    """Rates are those of one GPU, in a second."""

    flops: float = 700e12
    memory: float = 3e12
    node: float = 300e9
    network: float = 40e9
    node_gpus: int = 8
    latency: float = 10e-6  # of a call, and of a read-back
    launch: float = 0.0  # the host's time for an operator or a call
    buffered: int = 0  # a send of fewer bytes ends without its receive. NCCL promises none
    one_queue: bool = False

    def widened(self, times):
        """Both sides of each matmul grow, and so does each row. Weights' bytes, which grow more, are undercounted."""
        rates = {name: getattr(self, name) / times for name in ("memory", "node", "network")}
        return replace(self, flops=self.flops / times**2, **rates)

    def crosses_nodes(self, *ranks):
        return len({rank // self.node_gpus for rank in ranks}) > 1

    def computing(self, compute):
        return sum(max(flops / self.flops, size / self.memory) for flops, size in compute.operators)

    def sending(self, messages):
        """Each rank has a link within its node and one beyond it, and each carries both directions at once."""
        loads = Counter()
        for source, target, size in messages:
            rate = self.network if self.crosses_nodes(source, target) else self.node
            loads["out", source, rate] += size / rate
            loads["in", target, rate] += size / rate
        return self.latency + max(loads.values(), default=0)

    def collective(self, calls):
        call = calls[0]
        if call.kind == "all_to_all":
            return self.sending({message for each in calls for message in each.messages})
        return self.latency + _round_a_ring(call) / (self.network if self.crosses_nodes(*call.ranks) else self.node)


H100 = Machine()


def _round_a_ring(call):
    return call.bytes * (1 - 1 / len(call.ranks)) * (2 if call.kind == "all_reduce" else 1)


def _named(records, rank, at):
    event = records[rank][at]
    if isinstance(event, Wait):
        return f"{_named(records, rank, event.call)}, waited for"
    if isinstance(event, Call):
        what = list(map(tuple, event.messages)) or f"{event.bytes} bytes"
        return f"rank {rank}: {event.kind} of {what} ({event.detail}) among {event.ranks}, at {event.where}"
    return f"rank {rank}: {type(event).__name__} {getattr(event, 'where', '')}"


class _Graph:
    """A moment is (rank, index of an event, name). It comes `delay` after the last of those that it `needs`."""

    def __init__(self, records, machine, cold):
        self.records, self.machine, self.cold = records, machine, cold
        self.needs, self.delay = defaultdict(list), {}
        self.transfers = defaultdict(list)  # by rank and index of a call: moments at which data has arrived
        self._collectives = defaultdict(lambda: defaultdict(list))  # by communicator and rank: indices
        self._messages = defaultdict(lambda: ([], []))  # by communicator, source and target: sends and receives
        self._first_uses = defaultdict(dict)
        for rank in range(len(records)):
            self._add_rank(rank)
        for (_, ranks), by_rank in self._collectives.items():
            self._join_collectives(ranks, by_rank)
        for (_, source, target), (sends, receives) in self._messages.items():
            self._join_messages(source, target, sends, receives)
        for (_, ranks, *_), uses in self._first_uses.items() if cold else ():
            if missing := set(ranks) - uses.keys():
                first = _named(records, *next(iter(uses.items())))
                raise Deadlock(f"Ranks {sorted(missing)} never join the communicator that this opens:\n{first}")
            self._meet(uses.items())

    def _add(self, moment, needs, delay=0.0):
        self.needs[moment] += needs
        self.delay[moment] = delay
        return [moment]

    def _meet(self, events):
        for event in events:
            self.needs[*event, "returned"] += [(*other, "issued") for other in events]

    def _add_rank(self, rank):
        machine, host, device, streams = self.machine, [], [], {}
        for at, event in enumerate(self.records[rank]):
            start, end = (rank, at, "start"), (rank, at, "end")
            match event:
                case Compute(operators):
                    self._add(start, host + device)
                    host = self._add((rank, at, "issued"), host, machine.launch * len(operators))
                    device = self._add(end, host + self._add((rank, at, "done"), [start], machine.computing(event)))
                case Call():
                    issued = self._add((rank, at, "issued"), host, machine.launch)
                    host, communicator = self._add((rank, at, "returned"), issued), self._enlist(rank, at, event)
                    self._add(start, host + ([] if event.on_host else device) + streams.get(communicator, []))
                    streams[communicator] = self._add(end, [start])
                    if machine.one_queue and not event.on_host:
                        device = [start]
                case Wait(call) if self.records[rank][call].on_host:
                    host = self._add(end, [*host, (rank, call, "end")])
                case Wait(call):
                    device = self._add(end, [*self._add(start, host + device), (rank, call, "end")])
                case Copy():
                    device = self._add(end, host + device)
                case Read(copy):
                    host = self._add(end, host + self._add(start, [(rank, copy, "end")], machine.latency))
                case Synchronize():
                    host = self._add(end, host + device + [last for (last,) in streams.values()], machine.latency)

    def _enlist(self, rank, at, call):
        """Returns its communicator."""
        is_single = call.kind in ("send", "recv")
        communicator = (
            (call.group, tuple(sorted(call.messages[0][:2])), "pair") if is_single else (call.group, call.ranks)
        )
        self._first_uses[communicator].setdefault(rank, at)
        if call.kind in POINT_TO_POINT:
            for message in call.messages:
                self._messages[communicator, *message[:2]][message.target == rank].append((at, message))
        else:
            self._collectives[communicator][rank].append(at)
        return communicator

    def _refuse(self, reason, events):
        raise Mismatch("\n".join([reason, *(_named(self.records, *event) for event in events)]))

    def _join_collectives(self, ranks, by_rank):
        for turn in range(max(map(len, by_rank.values()))):
            events = [(rank, by_rank[rank][turn]) for rank in ranks if turn < len(by_rank[rank])]
            calls = [self.records[rank][at] for rank, at in events]
            if len(calls) < len(ranks):
                self._refuse("Some ranks of the group never make this call:", events)
            kinds = {(call.kind, call.detail, call.bytes * (call.kind != "all_to_all")) for call in calls}
            seen = Counter(message for call in calls for message in call.messages)
            if len(kinds) > 1 or set(seen.values()) - {2}:  # both ends state each message
                self._refuse("These calls meet, but differ:", events)
            arrived = self._add(
                (*events[0], "arrived"), [(*each, "start") for each in events], self.machine.collective(calls)
            )
            for event in events:
                self.needs[*event, "end"] += arrived
                self.transfers[event] += arrived

    def _join_messages(self, source, target, sends, receives):
        if len(sends) != len(receives):
            rank, longer = (source, sends) if len(sends) > len(receives) else (target, receives)
            self._refuse(f"{len(sends)} sends meet {len(receives)} receives. The last:", [(rank, longer[-1][0])])
        for turn, ((send, message), (receive, expected)) in enumerate(zip(sends, receives, strict=True)):
            events = [(source, send), (target, receive)]
            if message != expected:
                self._refuse("A send and its receive differ:", events)
            if self.cold and turn == 0:
                self._meet(events)
            starts = [(*each, "start") for each in events]
            arrived = self._add(
                (target, receive, f"message {turn} of {source}"), starts, self.machine.sending([message])
            )
            for event in events[message.bytes < self.machine.buffered :]:
                self.needs[*event, "end"] += arrived
                self.transfers[event] += arrived

    def times(self):
        try:
            order = list(TopologicalSorter(self.needs).static_order())
        except CycleError as error:
            events = dict.fromkeys(moment[:2] for moment in reversed(error.args[1]))
            lines = [
                _named(self.records, *each)
                for each in events
                if not isinstance(self.records[each[0]][each[1]], Compute)
            ]
            shown = lines if len(lines) <= 24 else [*lines[:12], "...", *lines[-12:]]
            raise Deadlock("\n".join(["Each waits for the next, and the last for the first:", *shown])) from None
        times = {}
        for moment in order:
            times[moment] = max((times[each] for each in self.needs[moment]), default=0.0) + self.delay[moment]
        return times


class Timeline:
    def __init__(self, graph):
        self._graph, self._times = graph, graph.times()
        self.seconds = max(self._times.values(), default=0.0)

    def events(self, kind):
        """The rank, index and event of each of a class."""
        records = enumerate(self._graph.records)
        return [
            (rank, at, each) for rank, record in records for at, each in enumerate(record) if isinstance(each, kind)
        ]

    def hidden(self, chosen):
        """The share of the chosen calls' time on the wire in which their rank computes."""
        busy, times, total, hidden = defaultdict(list), self._times, 0.0, 0.0
        for rank, at, _ in self.events(Compute):
            busy[rank].append((times[rank, at, "start"], times[rank, at, "done"]))
        for rank, at, call in self.events(Call):
            for arrived in self._graph.transfers[rank, at] if chosen(call) else ():
                start, end = times[arrived] - self._graph.delay[arrived], times[arrived]
                total += end - start
                hidden += sum(
                    min(end, last) - max(start, first) for first, last in busy[rank] if first < end and last > start
                )
        return hidden / total

    def sent(self, chosen, across_nodes=False):
        """Bytes that the chosen calls send to other ranks, or only to other nodes. A reduction goes round a ring."""
        messages = []
        for rank, _, call in self.events(Call):
            if chosen(call):
                neighbour = call.ranks[call.ranks.index(rank) - 1]
                messages += [
                    each for each in call.messages or [(rank, neighbour, _round_a_ring(call))] if each[0] == rank
                ]
        return sum(size for *ends, size in messages if not across_nodes or self._graph.machine.crosses_nodes(*ends))

    def exposed(self):
        """Seconds for which a compute stream stands in a wait, as a mean over ranks, by the call's kind and caller."""
        seconds, records = Counter(), self._graph.records
        for rank, at, wait in self.events(Wait):
            if not (call := records[rank][wait.call]).on_host:
                stood = self._times[rank, at, "end"] - self._times[rank, at, "start"]
                seconds[call.kind, call.where] += stood / len(records)
        return seconds

    def never_waited_for(self):
        waited = {(rank, wait.call) for rank, _, wait in self.events(Wait)}
        return [call for rank, at, call in self.events(Call) if (rank, at) not in waited]


def replay(records, machine=H100, cold=False):
    """`cold` suits records that begin with the first use of their groups."""
    return Timeline(_Graph(records, machine, cold))


def assert_runs_on_nccl(records):
    """Under the strictest rules. Nor may a rank wait for its whole device, or a pipeline read a value back."""
    timeline = replay(records, replace(H100, one_queue=True), cold=True)
    assert timeline.events(Call), "Nothing was recorded."
    assert not (calls := timeline.never_waited_for()), f"Never waited for: {calls}"
    reads = [each for each in timeline.events(Read) if each[2].where.startswith("pipeline_parallel/")]
    assert not (waits := timeline.events(Synchronize) + reads), f"The host waits: {waits}"

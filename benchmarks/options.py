"""What the command line chooses for every section."""

from typing import NamedTuple

from benchmarks.versions import TODAY, Version


class Options(NamedTuple):
    workloads: list[str]
    measurements: list[str]
    past: Version | None
    rounds: int | None  # by default each section has its own number
    peer_rounds: int | None

    @property
    def versions(self):
        return [TODAY, self.past] if self.past else [TODAY]

    def rounds_for(self, ours, peers, rounds, peer_rounds=None):
        """How many rounds each contender runs, given a section's own numbers."""
        rounds = self.rounds or rounds
        if self.peer_rounds is not None:
            peer_rounds = self.peer_rounds
        peer_rounds = rounds if peer_rounds is None else min(peer_rounds, rounds)
        return dict.fromkeys(ours, rounds) | dict.fromkeys(
            peers if peer_rounds else (), peer_rounds
        )

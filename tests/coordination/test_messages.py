"""A message arrives with the types that it was sent with."""

from unittest import mock

import numpy as np
import pytest

from tests.support import assert_same
from zshard.coordination import messages
from zshard.coordination.calls import Call, Failure
from zshard.formats.native.writer import Packed
from zshard.geometry.box import Box
from zshard.geometry.layout import Cut, Layout
from zshard.saving import descriptions
from zshard.saving import messages as sent
from zshard.saving.capture import capture
from zshard.saving.fingerprint import BoxChecksum
from zshard.saving.local_plan import LocalPlanner
from zshard.saving.merge import merge
from zshard.spec.chunk import Identity
from zshard.storage.commit.protocol import Ticket
from zshard.tree.selection import Selection

ASSIGNMENTS = sent.Assignments(
    [sent.ArrayWriters("a", 0, []), sent.ArrayWriters("b", None, [sent.BoxWriter((0, 4), 3)])],
    [sent.SidecarWriter("c", 0, None)],
    ["\ud800\t;="],
)


@pytest.mark.parametrize(
    "message",
    [
        sent.LocalPlan({"z": "1", "a": "2"}, {"mesh": (1, -1)}, ["*"]),
        sent.ToCompare(["a"]),
        sent.Fingerprints([(), (BoxChecksum((), "a;b=c"),)]),
        sent.GlobalPlan("id", Ticket("t", 0), "/x", True, None, {"forms": [[]]}, ASSIGNMENTS),
        sent.Written([Packed(2**64 - 1, 0, [2, 1], bytes(range(256)))]),
        sent.BasePlan("9", "id", (sent.BaseArray(1, 2, Identity("id", 0, 5), True),)),
        sent.Hashes([sent.PartialHash(0, 2, 2**128 - 1)], [3], None, 0),
        sent.ToLink((1, 2), (1, 2), (None, 3), (), True),
        sent.Reused((1, 2), (2**64 - 1,)),
        sent.Committed(),
        Failure(3, Call("/a/b", "b"), "StorageError", "full\n"),
        Failure(3, Call(), "", "", Call("/a/c", "c", "/a/b")),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_survives_its_encoding(message):
    assert_same(messages.decode(type(message), messages.encode(message).encode()), message)


LAYOUT = Layout((2, 2), ((Cut((0,), 3), Cut((1,), (1, 2))), ()))
FACTS = (6, 2), "float32", "torch", False, None


@pytest.mark.parametrize(
    "description",
    [
        descriptions.TensorNode(*FACTS, on_mesh=descriptions.OnMesh("mesh", LAYOUT)),
        descriptions.TensorNode(*FACTS, boxes=(Box((0, 0), (3, 2)),)),
        descriptions.TensorNode(*FACTS, boxes=()),
        descriptions.TensorNode(*FACTS, chunk_starts=((0, 4), (0,))),
        descriptions.ValueNode("text"),
        descriptions.LargeValueNode("text"),
        descriptions.ContainerNode([], 0),
        descriptions.PerRankNode(),
    ],
)
def test_a_description_survives_its_encoding(description):
    assert repr(descriptions.decode(descriptions.encode(description))) == repr(description)


def test_rank_0_parses_each_distinct_description_once():
    def plan_of(rank):
        state = {"shared": np.ones(3), f"stage{rank}": np.ones(4)}
        return LocalPlanner(capture(state, Selection()), [0]).plan([])

    plans = list(map(plan_of, range(64)))
    with mock.patch.object(descriptions, "decode", wraps=descriptions.decode) as decode:
        merged = merge(plans)
    assert decode.call_count == 3  # the dict, and a tensor of each shape
    assert (merged["shared"].ranks, merged["stage9"].ranks) == (tuple(range(64)), (9,))

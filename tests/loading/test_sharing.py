"""What the ranks of a collective load tell each other, at sizes that no test could run."""

from zshard.coordination import messages
from zshard.geometry.box import Box
from zshard.loading import sharing


def gathered(of_ranks):
    """As a coordinator gives them: equal messages are one object."""
    texts = list(map(messages.encode, of_ranks))
    decoded = {text: messages.decode(type(of_ranks[0]), text) for text in set(texts)}
    return [decoded[text] for text in texts]


def answers(wanted):
    kinds = sharing.common_kinds(gathered([sharing.own_kinds(own) for own in wanted]))
    return sharing.shares_of(gathered([sharing.own_wants(own, kinds) for own in wanted]))


def test_an_answer_grows_with_neither_ranks_nor_layers():
    def hsdp(size, layers):
        shards = size // 8
        norms = dict.fromkeys(range(layers), (Box.whole((64,)),))
        rows = [(Box((rank % shards * 4, 0), (4, 64)),) for rank in range(size)]
        return answers([norms | dict.fromkeys(range(layers, 2 * layers), own) for own in rows])

    small, large = hsdp(16, 1), hsdp(4096, 10)
    assert [each.ranks for each in large[5].cohorts] == [[*range(4096)], [*range(5, 4096, 512)]]
    assert max(len(messages.encode(each)) for each in large) < 1.3 * len(messages.encode(small[0]))


def test_ranks_with_nothing_in_common_hear_of_nothing():
    found = answers([{0: [Box((rank,), (1,))], 1 + rank: [Box((), ())]} for rank in range(9)])
    assert found == [([], [], False)] * 9


def test_rows_and_columns_that_would_shatter_are_shared_only_where_equal():
    rows = [Box((n, 0), (1, 100)) for n in range(100)]
    columns = [Box((0, n), (100, 1)) for n in range(100)]
    found = answers([{0: [box]} for box in (*rows, *columns, rows[0])])
    assert [rank for rank, each in enumerate(found) if each.cells] == [0, 200]
    assert [cell.box for cell in found[0].cells] == rows[:1]

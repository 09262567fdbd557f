from offload.engine.revisits import RetainedGraph


def retained(routes, blocks):
    graph = RetainedGraph(routes)
    for block in blocks:
        graph.add(block)
    return graph


def test_a_graph_is_expected_to_be_revisited_as_the_last_one_of_its_size_was():
    routes = {}
    first = retained(routes, "abcdef")
    assert [first.revisit(block) for block in "bdf"] == [None, None, None]
    second = retained(routes, "ABCDEF")
    assert [second.revisit(block) for block in "BDF"] == [["D", "F"], ["F"], []]
    assert retained(routes, "ABCDE").revisit("B") is None


def test_a_pass_that_leaves_the_route_is_no_longer_expected_to_follow_it():
    routes = {}
    first = retained(routes, "abcdef")
    for block in "acef":
        first.revisit(block)
    second = retained(routes, "ABCDEF")
    assert [second.revisit(block) for block in "ABE"] == [["C", "E", "F"], None, None]


def test_a_pass_against_the_order_of_the_first_is_expected_to_go_on():
    graph = retained({}, "abcdef")
    assert [graph.revisit(block) for block in "fd"] == [None, ["c", "b", "a"]]


def test_a_route_stops_growing_however_often_a_graph_is_revisited():
    routes = {}
    graph = retained(routes, "ab")
    for block in "ab" * 100:
        graph.revisit(block)
    assert len(routes[2]) == 8

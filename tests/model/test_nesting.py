from otel_ml._base import limits
from otel_ml._model.nesting import flatten


def test_names_are_joined_in_the_order_given():
    nested = {"a": {"b": {0: 1}, "c": [2]}, "empty": {}, "d": None}

    assert list(flatten(nested).items()) == [("a/b/0", 1), ("a/c", [2]), ("d", None)]
    assert flatten(nested, ".", keep_empty=True) == {"a.b.0": 1, "a.c": [2], "empty": {}, "d": None}


def test_a_mapping_that_holds_itself_ends_at_the_limit():
    loop = {}
    loop["a"] = loop

    assert list(flatten(loop)) == ["/".join("a" * (limits.NESTING + 1))]

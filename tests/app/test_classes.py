from pathlib import Path

import pytest

from lightning_ctc.app.classes import class_indices, class_names


@pytest.mark.parametrize(
    "names", [["0", "2", "10"], ["-10", "-1", "0.5", "02", "1e1"], ["2", "10", "nan", "other"], ["B", "a10", "a2"]]
)
def test_numbers_are_in_numeric_order_and_other_names_follow(names):
    assert class_names(names[::-1] * 2, Path()) == names


def test_one_class_is_refused():
    with pytest.raises(ValueError, match="one class, 'images'"):
        class_names(["images"], Path())


def test_classes_are_matched_by_name_or_by_their_one_number():
    assert class_indices(["c", "b"], ["a", "b", "c"], Path()) == [2, 1]
    assert class_indices(["7", "1.0", "cat"], ["1", "007", "cat "], Path()) == [1, 0, 2]
    for label, classes in (("B", ["a", "b"]), ("1.100", ["1.1", "1.10"])):
        with pytest.raises(ValueError, match=rf"source lacks: \['{label}'\]"):
            class_indices([label], classes, Path())

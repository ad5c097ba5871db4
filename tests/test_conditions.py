"""Conditions on columns choose the rows that they say, and run nothing."""

import numpy as np
import pytest

from hookrun.common.conditions import Classes, Condition
from hookrun.errors import BadInput

COLUMNS = {
    "split": ["train", "test", "test", None],
    "age": ["9", "10", "", "31.5"],
    "limit": ["10", "9", "1", "100"],
    "score": np.array([0.9, np.nan, -1, 0.1], np.float32),
    "seen": ["TRUE", "false", "true", ""],
    "day": np.array(["2024-01-02", "2023-12-31", "", "2024-03-01"], object),
    "label": Classes(np.array([0, 1, 1, -1]), ["cat", "dog"]),
    "prediction": Classes([1, 1, 0, 2], ["dog", "cat", "hen"]),
    "synset": Classes([0, 0, 1, 1], ["n01", "n02"]),
    "patient id": ["9007199254740993", "9007199254740992", "007", "7"],
    "gradcam.deletion": [1, 2, None, 4],
}


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("split=='test'", [1, 2]),
        (" split == test", [1, 2]),
        ("split != 'test'", [0, 3]),
        ("split in ['train', 'val'] or age > 30", [0, 3]),
        ("split not in (train,)", [1, 2, 3]),
        ("split in []", []),
        ("'es' in split", [1, 2]),
        ("age < 10", [0]),
        ("not age < 10", [1, 3]),
        ("age != 9", [1, 3]),
        ("age == ''", [2]),
        ("score == None", [1]),
        ("age < limit", [0, 3]),
        ("-1 <= score < 0.5", [2, 3]),
        ("score == 0.9", [0]),
        ("score > 0 or split == 'test'", [0, 1, 2, 3]),
        ("not (score > 0 and split == 'test')", [0, 2, 3]),
        ("seen", [0, 2]),
        ("not seen", [1]),
        ("seen == false", [1]),
        ("day < '2024-02'", [0, 1]),
        ("label == 'dog'", [1, 2]),
        ("label != 1", [0]),
        ("label == prediction", [0, 2]),
        ("label == synset", [0, 2]),
        ("`patient id` == 9007199254740993", [0]),
        ("`patient id` == '7'", [3]),
        ("`patient id` == 7", [2, 3]),
        ("gradcam.deletion >= 2 and split != '`'", [1, 3]),
    ],
)
def test_a_condition_chooses_its_rows(text, rows):
    assert np.flatnonzero(Condition(text, "--where").holds(COLUMNS, 4)).tolist() == rows


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("split='test'", "Write == to compare"),
        ("", "cannot be parsed"),
        ("(age > 1) & (age < 3)", "is no comparison"),
        ("age + 1 > 3", "is no column, number or quoted text"),
        ("age is None", "in place of `is`"),
        ("spilt == 'test'", "Did you mean split"),
        ("split == tset", "quote it: 'tset'"),
        ("split > 3", "split holds 'train', which is not a number"),
        ("score == 'high'", "'high' is not a number"),
        ("not " * 5000 + "seen", "cannot be parsed"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_condition_is_refused(text, said):
    with pytest.raises(BadInput, match=said):
        Condition(text, "--where").holds(COLUMNS, 4)


def test_a_call_is_refused_and_not_made(tmp_path):
    with pytest.raises(BadInput, match="is no column"):
        Condition(f"open({str(tmp_path / 'made')!r}, 'w') == 1", "--where")
    assert not list(tmp_path.iterdir())

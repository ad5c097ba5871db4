import unicodedata

import pytest
from intake import loaded, opened, save_pictures

from hookrun.config import runs_from_keys
from hookrun.errors import BadInput, UnreadableSample

CLEAN = 'path,label\nin/a.png,dog\n"in/é, b.png",crème\n'


@pytest.fixture
def read(tmp_path):
    save_pictures(tmp_path, "in/a.png", "in/é, b.png")

    def read(content, name="m.csv", **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return opened(path=tmp_path / name, **keys)

    return read


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN),
        "sep=;\nPath;Label\nin/a.png;dog\nin/é, b.png;crème\n",
        'CLASS\tFile Name\tnote\ndog\tin/a.png\t"odd" one\n\t\t\ncrème\tin/é, b.png\n',
        'Images,,\nExported on Monday\n\n path , label ,\n in/a.png , dog ,\n,,\n"in/é, b.png" , crème,\n',
        ',image,category\n0,in/a.png,dog\n,image,category\n1,"in/é, b.png",crème',
        'in/a.png,dog\n"in/é, b.png",crème\n',
        '{"path": "in/a.png", "label": "dog"}\n\n{"label": "crème", "path": "in/é, b.png"}\n',
    ],
)
def test_tables_as_people_save_them(read, content):
    samples = read(content)
    assert [(sample.id, sample.label) for sample in loaded(samples)] == [("in/a.png", 1), ("in/é, b.png", 0)]
    assert samples.class_names == ["crème", "dog"]


def test_a_json_list(read):
    samples = read('[\n{"file": "in/a.png",\n "y": 4.0},\n{"file": "in/a.png", "y": 2}]', "m.json")
    assert [samples.identify(index)[:2] for index in range(2)] == [("in/a.png", 4), ("in/a.png#2", 2)]
    assert samples.where(1).endswith("m.json, line 4")


def test_numbers_are_indices_however_they_are_spelt(read):
    spellings = ["3", "3.0", "3,0", " +3 ", "03", "3.000000000000000000e+00"]
    samples = read("path;label\n" + "".join(f"in/a.png;{spelling}\n" for spelling in spellings))
    assert (samples.labels, samples.class_names) == ([3] * 6, None)


def test_columns_root_and_classes_can_be_chosen(read, tmp_path):
    (tmp_path / "classes.txt").write_text("owl\n747\ndog\n")
    table = "Title\nscan,kind,label\na.png,dog,x\na.png,747,y\n"
    keys = {"input_column": "Scan", "root": tmp_path / "in"}
    assert read(table, label_column="kind", classes=tmp_path / "classes.txt", **keys).labels == [2, 1]
    assert read(
        table,
        label_column="kind",
        classes=runs_from_keys({"dataset.classes": {"dog": 1, "747": 0}}).config.dataset.classes,
        **keys,
    ).labels == [1, 0]
    assert read(table, label_column="none", **keys).labels is None


def test_a_missing_picture_is_announced_and_names_its_line(read, caplog):
    samples = read("path\nin/a.png\n\nin/gone.png\n")
    assert "m.csv, line 4" in caplog.text
    with pytest.raises(UnreadableSample, match=r"'in/gone\.png'.*m\.csv, line 4"):
        samples.load(1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\nin/a.png,1\nin/a.png,\n", "line 3 has no label"),
        ("path,label\nin/a.png,1.5\n", "line 2: the label '1.5' is not a class index"),
        ("path,label\nin/a.png,1.200\n", "decimals or thousands"),
        ("path,label\nin/a.png,1\nin/a.png,dog\n", "mix numbers and names"),
        ("path,label\nin/a.png,Dog\nin/a.png,dog\n", "line 3: the label 'dog' is spelt 'Dog'"),
        ("path,label\nin/é, b.png,dog\n", "line 2 has 3 cells"),
        ('path,label\n"in/a.png,dog\nin/a.png,cat\n', "line 2 has a quote"),
        ("path,label,Label\nin/a.png,1,2\n", "both 'label' and 'Label'"),
        ("scan,kind\nin/a.png,1\n", "'scan', 'kind'.*dataset.input_column"),
        ("path,label\n,dog\n", "line 2 has nothing under 'path'"),
        ("path\na.png\n", "dataset.root"),
        ("path,label\n", "no samples"),
        ("", "no samples"),
        ('{"path": "in/a.png"}\n{"path": }\n', "line 2 is not valid JSON"),
        pytest.param('{"path": ' + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("path\n" + "a" * 1_000_001, "line 2 has more than the limit", id="long"),
        pytest.param("path\n" + "a" * 9_000_000, "line 2 has more than the limit", id="endless"),
        pytest.param("\n" * 10_000_001, "limit of 10,000,000 lines", id="many"),
        ("The cat sat.\nThen, it left.\n", "no column of file paths"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)

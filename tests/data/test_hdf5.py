import h5py
import numpy as np
import pytest
from intake import causes, loaded, opened

from hookrun.errors import BadInput

X = np.arange(24, dtype="float32").reshape(6, 4) + 1


def write(path, **entries):
    with h5py.File(path, "w") as file:
        for name, entry in entries.items():
            if isinstance(entry, h5py.VirtualLayout):
                file.create_virtual_dataset(name, entry)
            else:
                file[name] = entry
    return path


def halves(*files, sliced=False):
    layout = h5py.VirtualLayout((6, 4), "f4")
    for start, file in zip((0, 3), files, strict=False):
        source = h5py.VirtualSource(file, "x", (3, 4))
        layout[start : start + 3] = source[:3, :4] if sliced else source
    return layout


def rows(samples):
    return np.stack([sample.inputs[0] for sample in loaded(samples)])


@pytest.mark.parametrize("sliced", [False, True])
def test_a_virtual_dataset_is_read_whole_or_refused(tmp_path, sliced):
    write(tmp_path / "a.h5", x=X[:3])
    path = write(tmp_path / "all.h5", x=halves("a.h5", "/moved/away/b.h5", sliced=sliced))
    outer = h5py.VirtualLayout((6, 4), "f4")
    outer[:] = h5py.VirtualSource("all.h5", "x", (6, 4))
    wrappers = [
        path,
        write(tmp_path / "outer.h5", x=outer),
        write(tmp_path / "link.h5", x=h5py.ExternalLink("all.h5", "x")),
    ]
    for content in (None, {"other": X[3:]}, {"x": X[3:5]}):
        if content:
            write(tmp_path / "new.h5", **content).replace(tmp_path / "b.h5")
        for wrapper in wrappers:
            with pytest.raises(BadInput, match=r"b\.h5, which is missing or too short"):
                opened(path=wrapper)
    write(tmp_path / "new.h5", x=X[3:]).replace(tmp_path / "b.h5")
    for wrapper in wrappers:
        samples = opened(path=wrapper)
        assert np.array_equal(rows(samples), X)
        assert causes(samples) == []


def test_a_virtual_dataset_with_a_gap_gets_a_caveat(tmp_path):
    write(tmp_path / "a.h5", x=X[:3])
    assert causes(opened(path=write(tmp_path / "all.h5", x=halves("a.h5")))) == ["input_assumed"]


def test_links_are_followed(tmp_path):
    write(tmp_path / "labels.h5", y=np.arange(6) % 2)
    links = {"x": h5py.SoftLink("/raw/scan"), "y": h5py.ExternalLink("labels.h5", "y"), "raw/up": h5py.SoftLink("/")}
    samples = opened(path=write(tmp_path / "all.h5", **{"raw/scan": X}, **links))
    assert np.array_equal(rows(samples), X)
    assert (samples.labels, causes(samples)) == ([0, 1, 0, 1, 0, 1], [])


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "x")])
def test_a_broken_link_does_not_let_another_array_stand_in(tmp_path, link):
    with pytest.raises(BadInput, match=r"x is a link to .*gone"):
        opened(path=write(tmp_path / "all.h5", x=link, other=X))


def test_an_array_that_is_left_out_gets_a_caveat(tmp_path):
    path = write(tmp_path / "all.h5", x=X, depth=-X)
    assert causes(opened(path=path)) == ["input_assumed"]
    assert causes(opened(path=path, input_column="x")) == []

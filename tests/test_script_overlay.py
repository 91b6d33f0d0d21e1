"""Reading through the overlay is quick where nothing has changed, and never out of date."""

import os
from pathlib import Path

import pytest

from stepbench.scripts import overlay
from stepbench.scripts.guard.caches import Additions


@pytest.fixture
def views(tmp_path, monkeypatch):
    """Two processes' views of one scratch folder, and a project with a linked folder."""
    (tmp_path / "project/data").mkdir(parents=True)
    (tmp_path / "project/data/a.txt").write_text("a")
    (tmp_path / "project/linked").symlink_to("data")
    monkeypatch.chdir(tmp_path / "project")
    server = tmp_path / "server"
    return [overlay.Overlay(str(server / "1"), str(server), Additions(())) for _ in range(2)]


def test_the_disk_is_asked_once_for_a_folder_and_not_for_each_file(views, monkeypatch):
    asked = []
    monkeypatch.setattr(overlay, "_exists", asked.append)
    assert all(views[0].is_untouched(f"data/{number}.jpg") for number in range(100))
    assert len(asked) == 2


@pytest.mark.parametrize("path", ["data/a.txt", "linked/a.txt", Path("data/../data/a.txt")])
@pytest.mark.parametrize("change", ["writing", "remove_tree"])
def test_a_change_by_another_process_is_seen_at_once(views, path, change):
    reader, writer = views
    assert reader.is_untouched(path) and reader.is_untouched(os.path.abspath(path))
    getattr(writer, change)(writer.locate("data/a.txt"))
    assert not reader.is_untouched(path) and not reader.is_untouched(os.path.abspath(path))


def test_a_folder_that_only_the_script_has_is_never_taken_for_untouched(views):
    view = views[0]
    place = view.creating(view.locate("new"))
    assert not view.is_untouched("new/a.txt")  # Another process may ask before it is made.
    os.mkdir(place)
    os.chdir(place)
    assert not view.is_untouched("../data/a.txt")

import os

import pytest

from rolloutd.system.folders import make_locked, remove_tree, taking_over


def test_a_run_folder_can_be_taken_over_only_once_its_holder_lets_go(tmp_path):
    lock = make_locked(folder := tmp_path / "run")
    with pytest.raises(BlockingIOError), taking_over(folder):
        pass
    os.close(lock)
    with taking_over(folder), pytest.raises(BlockingIOError), taking_over(folder):
        pass
    assert list(tmp_path.iterdir()) == [folder]


def test_a_tree_is_removed_without_its_permissions_and_links_are_not_followed(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").touch()
    (closed := tmp_path / "tree" / "closed").mkdir(parents=True)
    (closed / "link").symlink_to(outside)
    closed.chmod(0)
    remove_tree(tmp_path / "tree")
    assert sorted(tmp_path.rglob("*")) == [outside, outside / "kept"]

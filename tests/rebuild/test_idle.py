"""The stamp, with enough folders for two processes to share them."""

from buildkit.base import stats
from buildkit.install.old_processes import OnDisk
from buildkit.rebuild.stamp import IdleAnswer, Stamp, _recall

ANSWER = IdleAnswer(OnDisk([], 1, 0.0, ""), [], "{}", "{}")


def test_a_change_in_any_of_many_folders_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDKIT_WORK_DIR", str(tmp_path / "work"))
    paths = [tmp_path / f"folder{number}/kernel.h" for number in range(300)]
    for path in paths:
        path.parent.mkdir()
        path.write_text("old")
    stamp = Stamp(None, (), {})

    def recalled():
        _recall.cache_clear()
        return stamp.recall()

    for edited in (paths[0], paths[1], paths[-2], paths[-1]):
        stamp.leave({str(path): stats.signature(str(path)) for path in paths}, ANSWER)
        assert recalled() == ANSWER
        edited.write_text("longer")
        assert recalled() is None

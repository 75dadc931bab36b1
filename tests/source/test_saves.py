import time

from buildkit.base import stats
from buildkit.base.events import Events
from buildkit.source import saves


def test_a_poll_does_not_repeat_a_save_that_inotify_has_told_of(tmp_path, monkeypatch):
    monkeypatch.setattr(saves, "_BEHIND_INOTIFY", (2.0, 1))
    (source := tmp_path / "k.cu").write_text("old")
    with saves.Saves(tmp_path, lambda *_: True, Events(), poll=False) as heard:
        heard.expect({str(source): stats.signature(source)})
        source.write_text("new")
        assert heard.wait() == {str(source)}
        time.sleep(2.3)
        assert not heard.pending()

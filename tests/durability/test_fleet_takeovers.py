from types import SimpleNamespace

from benchmarks import fleet_takeovers
from benchmarks.fleet_takeovers import Timeline


def test_a_pause_is_counted_from_the_faults_that_struck_the_run(tmp_path, monkeypatch):
    timeline = Timeline(tmp_path)

    def at(seconds):
        monkeypatch.setattr(fleet_takeovers, "time", lambda: seconds)
        return timeline

    def pauses(id, next_kind="resumed"):
        records = [SimpleNamespace(kind="called", time=0), SimpleNamespace(kind=next_kind, time=30)]
        found = timeline.pauses_of(SimpleNamespace(id=id, conversation=f"of-{id}"), records)
        return [(pause.seconds, pause.longest_takeover) for pause in found]

    (tmp_path / "1.claims").write_text('["run/a", true]\n["run/b", true]\n["run/c", true]\n["run/c", false]\n')
    (tmp_path / "2.claims").write_text('["conversation/of-b", true]\n["run/c", tr')
    at(10).process_has_stopped(1)
    at(16).process_has_stopped(2)
    assert pauses("a") == pauses("a", next_kind="model") == [(20, 20)]
    assert pauses("b") == [(20, 14)]
    assert (pauses("c"), pauses("c", next_kind="model")) == ([(30, 30)], [])
    at(22).server_is_back()
    assert pauses("b") == [(20, 8)]

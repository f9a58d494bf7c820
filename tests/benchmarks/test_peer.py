"""How the comparison with the peers chooses, compares and resumes."""

import dataclasses

import pytest
import typer

from benchmarks import peer
from benchmarks.launch import NotStarted
from benchmarks.llama_cpp import IK_LLAMA_CPP, LLAMA_CPP, identify, launch_peer
from benchmarks.peer import Bench, Row, settings_to_try, table_row, trial_rank
from benchmarks.runs import Journal, Run
from formwork.server.bench.report import Reply, score
from formwork.server.bench.workload import Case

CASE = Case(messages=[{"role": "user", "content": "?"}], schema={"type": "object"})
ROW = Row("receipts", 1, [CASE] * 8)


def result(seconds, text="{}", finish_reason="stop", count=8):
    replies = [Reply(text, finish_reason, tokens=10, seconds=1)] * count
    return Run(score([CASE] * count, replies, model="m", concurrency=1, seconds=seconds), 100, 1)


def program(path, usage):
    path.write_text(f"#!/bin/sh\necho '{usage}'\nexit 1\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("seconds", [(4, 6), (6, 4)])
def test_the_ratio_is_to_the_faster_peer(seconds):
    peers = dict(zip(["plain", "ik-rtr"], map(result, seconds), strict=True))
    assert table_row(ROW, result(2), peers).split(" | ")[2].startswith("**2.00")


def test_a_setting_loses_by_broken_replies_and_not_by_long_ones():
    broken, cut_off, slow = result(1, "no"), result(2, "{", "length"), result(3)
    assert trial_rank(broken.report) < trial_rank(slow.report) < trial_rank(cut_off.report)


def test_a_choice_narrows_only_its_own_peer_and_row():
    chosen = ["kv-unified", "ngram-mod", "receipts/1=plain"]
    assert settings_to_try(LLAMA_CPP, ROW, chosen) == ["plain"]
    assert settings_to_try(LLAMA_CPP, ROW._replace(clients=8), chosen) == ["kv-unified", "ngram-mod"]
    assert settings_to_try(IK_LLAMA_CPP, ROW, chosen) == list(IK_LLAMA_CPP.settings)


@pytest.mark.parametrize("choice", ["rtr", "plain", "receipts/2=ik-plain", "receipts/8=ik-rtr-ngram-mod"])
def test_a_choice_that_would_do_nothing_is_refused(choice):
    with pytest.raises(typer.BadParameter, match=choice):
        peer._check_settings([choice], [ROW, ROW._replace(clients=8)], [IK_LLAMA_CPP])


def test_another_program_is_refused_and_a_failed_start_shows_the_log(tmp_path):
    with pytest.raises(SystemExit, match="is not the llama-server"):
        identify(program(tmp_path / "other", "--port"))
    fork = program(tmp_path / "fork", "-rtr, --run-time-repack")
    with pytest.raises(NotStarted, match=r"ik_llama\.cpp did not start:\n-rtr"):
        launch_peer(fork, tmp_path, "ik-rtr", 1, 1).__enter__()


def test_trials_are_short_and_a_second_sitting_repeats_no_run(tmp_path, monkeypatch):
    binary, made = program(tmp_path / "server", "--no-repack"), []

    def run(setting, cases, clients, busy):
        made.append((setting, len(cases)))
        if setting == "no-flash":
            raise NotStarted
        return result({"plain": 2, "ngram-mod": 1}[setting], count=len(cases))

    def sitting(settings, threads=2):
        bench = Bench(binary, threads, 1024, False, Journal(tmp_path / "runs.jsonl"))
        return bench.run_peer(ROW, binary, bench.best_setting(ROW, binary, settings, 3))

    monkeypatch.setattr(peer, "launch_peer", lambda binary, gguf, setting, *_: setting)
    monkeypatch.setattr(peer, "run", run)
    first = sitting(["plain", "no-flash", "ngram-mod"])
    assert made == [("plain", 3), ("no-flash", 3), ("ngram-mod", 3), ("ngram-mod", 8)]
    second = sitting(["plain", "ngram-mod"])
    assert len(made) == 4 and second == dataclasses.replace(first, is_resumed=True)
    assert peer.RESUMED in table_row(ROW, first, {"ngram-mod": second})
    assert not sitting(["ngram-mod"], threads=1).is_resumed

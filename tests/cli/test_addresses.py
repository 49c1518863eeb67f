"""A server's address is never taken for a file, and its password is never shown, however it was mistyped."""

import pytest

from remit import Agent, DefinitionError, System
from remit.cli import main

MISTYPED = [
    "host=db user=desk password=s3cret",
    "postgresql:/desk:s3cret@db/desk",
    "postgresql//desk:s3cret@db/desk",
    "postgresql+asyncpg//desk:s3cret@db/desk",
    "postgresql//db/desk",
    "desk:s3cret@db/desk",
    "mysql://desk:s3cret@db/desk",
    "sqlite:desk.db",
]


@pytest.mark.parametrize("address", MISTYPED)
def test_it_is_no_file(address, capsys):
    with pytest.raises(DefinitionError, match="begins with postgresql://") as refusal:
        System(Agent("a"), journal=address)
    assert main(["runs", "--journal", address]) == 2
    assert "s3cret" not in f"{refusal.value}{capsys.readouterr()}"


@pytest.mark.parametrize("words", [["runs"], ["runs", "--jornal"]])
def test_a_url_without_its_flag_is_not_echoed_whole(words, capsys):
    with pytest.raises(SystemExit):
        main([*words, "postgresql://desk:s3cret@db/desk"])
    assert "postgresql://desk:***@db/desk" in capsys.readouterr().err


@pytest.mark.parametrize("option", [["--namespace", "staging"], ["--nats", "name=desk"]])
def test_an_option_of_a_cluster_is_not_ignored_beside_a_journal(option, tmp_path, capsys):
    assert main(["forget", "acme", "--journal", str(tmp_path / "j.db"), *option]) == 2
    assert "go with --cluster URL" in capsys.readouterr().err


def test_check_says_that_it_left_the_journal_of_the_environment_alone(tmp_path, monkeypatch, capsys):
    (target := tmp_path / "lone_desk.py").write_text("from remit import Agent\ndesk = Agent('desk')\n")
    monkeypatch.setenv("REMIT_JOURNAL", "postgresql://desk:s3cret@127.0.0.1/desk")
    assert main(["check", str(target)]) == 0
    assert 'No open run was checked. To check them, add --journal "$REMIT_JOURNAL".' in capsys.readouterr().out


def test_a_login_with_no_scheme_and_no_flag_is_not_echoed_whole(capsys):
    with pytest.raises(SystemExit):
        main(["runs", "desk:s3cret@db/desk"])
    assert "desk:***@db/desk" in capsys.readouterr().err

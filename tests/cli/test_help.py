from importlib.metadata import version

from tests.processes import cli


def test_the_list_of_commands_cuts_no_summary_short():
    commands = cli("--help").partition("Commands:")[2]
    assert "serve" in commands
    assert "..." not in commands


def test_version_names_the_installed_release():
    assert cli("--version") == f"pulse-p2p {version('pulse-p2p')}"

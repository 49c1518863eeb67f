"""The agent that `remit chat` starts when it is given no target."""

from pathlib import Path

from remit import Agent, Files, Shell, Skills, ask_human

INSTRUCTION = """\
You are a coding agent working in the user's current folder. Read the code before you change it, make the smallest \
change that does the job, and run the tests if there are any. Say briefly what you did and what you could not check.

{{file_silent:AGENTS.md}}

{{agentSkills}}"""


def coder() -> Agent:
    """Every command and every change to a file needs approval, so nothing in the folder runs unasked."""
    here = Path.cwd()
    tools = Shell(here), Files(here, approval=True), Skills(shell=False), ask_human
    return Agent("coder", INSTRUCTION, description="Reads, edits and runs code in the current folder.", tools=tools)

"""The `meshgate` command. Each subcommand is a module, imported only when it is run."""

import importlib

import click

_COMMANDS = {
    "plan": "plan",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_LazyGroup)
@click.version_option(package_name="meshgate")
def main() -> None:
    """Form multi-node ML jobs, and see why one has not formed."""

"""`kbench merge`."""

from pathlib import Path

import click


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="A new folder for the run."
)
def merge(folders: tuple[Path, ...], output: Path) -> int:
    """Join the shards below each DIR into one run, or import Harbor job folders.

    A shard that was run again replaces the old one. Exits with 2 if shards or trials are missing; the run is
    written all the same, and `pytest --kbench-resume` can finish it.
    """
    from pytest_kbench.cli.merging import merge
    from pytest_kbench.system.text import printable

    merged = merge(folders, output)
    for each in merged:
        for line in (*each.notes, *each.gaps):
            click.echo(printable(line), err=True)
        click.echo(each.run.path)
    return 2 if any(each.gaps for each in merged) else 0

"""A pytest plugin that keeps instances by position, for `TAU_START_INDEX` and `TAU_END_INDEX`."""

import pytest

from pytest_kbench.engine.state import SLOT


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--instance-range", metavar="START:END", default=":", help="as a Python slice")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    start, end = (int(part) if part else None for part in config.option.instance_range.split(":"))
    ids = {item: item.stash[SLOT].instance.id for item in items if SLOT in item.stash}
    kept = set(list(dict.fromkeys(ids.values()))[start:end])
    dropped = {item: id for item, id in ids.items() if id not in kept}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]

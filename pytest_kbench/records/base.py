"""What all stored records share: camelCase JSON, and times as UTC text."""

from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Record(BaseModel):
    """An immutable value that is stored as JSON. Unknown keys survive a read and a write."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        extra="allow",
        defer_build=True,
    )

    def to_json(self) -> dict[str, Any]:
        """The stored form, without unset keys."""
        return self.model_dump(exclude_none=True)


def timestamp(moment: datetime | None = None) -> str:
    """`2026-12-25T15:31:07.152Z`; now by default."""
    moment = (moment or datetime.now(UTC)).astimezone(UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def id_stamp(moment: str | None = None) -> str:
    """A `timestamp` as part of a folder's name; now by default."""
    return (moment or timestamp()).replace(":", "-").replace(".", "-")

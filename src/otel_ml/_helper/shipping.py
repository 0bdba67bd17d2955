"""Has the journals of a process that hangs or has ended sent, with what was seen of it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._helper.messages import Message
from otel_ml._helper.remote_shipper import RemoteShipper
from otel_ml._helper.surroundings import KEY_VARIABLES, Surroundings, current_keys
from otel_ml._ship.account import Account
from otel_ml._ship.backlog import find_journals
from otel_ml._ship.delivery import Delivery
from otel_ml._ship.destination import Destination
from otel_ml._ship.state import ShipperState


def describe(takers: Sequence[object]) -> list[Message]:
    """In the job: those of its destinations that take records as they are."""
    return [
        _describe_one(one)
        for one in takers
        if isinstance(one, RemoteShipper) and registry.taking_records([one.destination.address])
    ]


def _describe_one(shipper: RemoteShipper) -> Message:
    to, (directory, settings, _) = shipper.destination, shipper.surroundings
    settings = {name: value for name, value in settings.items() if name not in KEY_VARIABLES}
    return {
        "address": to.address,
        "name": to.name,
        "signals": to.signals,
        "directory": directory,
        "settings": settings | current_keys(),
    }


def ship(journals: Sequence[Message]) -> list[str]:
    """In the helper that watches, within the process's own deadline.

    Returns what was not sent, in sentences.
    """
    deadline = Deadline(max((one["timeout_s"] for one in journals), default=0))
    return [line for one in reversed(journals) for line in _ship_one(one, deadline)]


def _ship_one(described: Message, deadline: Deadline) -> list[str]:
    others = Surroundings.now().others
    surroundings: dict[Destination, Surroundings] = {}
    for one in described["send_to"]:
        to = Destination()
        to.address, to.name, to.signals = one["address"], one["name"], tuple(one["signals"])
        surroundings[to] = Surroundings(one["directory"], one["settings"], others)

    def make(to: Destination, root: Path, health: Health, size: Callable[[], int]) -> RemoteShipper:
        return RemoteShipper(
            *(to, root, health, size),
            latest=LatestValues(),
            timeout_s=0,
            surroundings=surroundings[to],
            state=_state_on_disk(to, root),
        )

    folder, directory = Path(described["folder"]), Path(described["directory"])
    delivery = Delivery(folder, directory, list(surroundings), Health(), make_shipper=make)
    delivery.start()
    delivery.close(deadline)
    return delivery.unsent()


def _state_on_disk(to: Destination, root: Path) -> ShipperState:
    """What is left if no sender starts in time."""
    try:
        waiting_bytes = Account(to, root).of(find_journals(root))["waiting_bytes"]
    except OSError:
        waiting_bytes = 0
    return ShipperState(others_waiting_bytes=waiting_bytes)

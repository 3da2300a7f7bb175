"""The parts of a chat's answer, in the order in which the model writes them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str
    id: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next piece of the JSON of the call that started last."""

    text: str


Event = Reasoning | Content | CallStart | Arguments

"""Requests for JSON that is mostly free text. They stay fixed, and nothing is tuned on them."""

from typing import Any

_TEXT = {"type": "string"}
_NUMBER = {"type": "integer"}


def _object(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _list_of(item: dict[str, Any], count: int) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": count, "maxItems": count}


# Each prompt with its schema.
REQUESTS = [
    (
        "Describe a museum of clocks for a travel guide. Answer in JSON.",
        _object({"name": _TEXT, "description": _TEXT, "highlights": _list_of(_TEXT, 3)}),
    ),
    (
        "A customer says that their kettle leaks. Write a support ticket in JSON.",
        _object({"title": _TEXT, "summary": _TEXT, "suggested_reply": _TEXT, "priority": _NUMBER}),
    ),
    (
        "Explain why the sea is salty. Answer in JSON.",
        _object({"short_answer": _TEXT, "explanation": _TEXT, "further_question": _TEXT}),
    ),
    (
        "Give the steps for planting a tree, in JSON.",
        _object({"goal": _TEXT, "steps": _list_of(_object({"action": _TEXT, "reason": _TEXT}), 3)}),
    ),
    (
        "Invent a character for a novel set on a canal boat. Answer in JSON.",
        _object({"name": _TEXT, "age": _NUMBER, "background": _TEXT, "motivation": _TEXT}),
    ),
    (
        "Weigh up cycling to work. Answer in JSON.",
        _object({"advantages": _list_of(_TEXT, 2), "disadvantages": _list_of(_TEXT, 2), "verdict": _TEXT}),
    ),
    (
        "Write two quiz questions about volcanoes, in JSON.",
        _object({"questions": _list_of(_object({"question": _TEXT, "answer": _TEXT}), 2)}),
    ),
    (
        "Announce a change in a library's opening hours. Answer in JSON.",
        _object({"headline": _TEXT, "message": _TEXT, "contact": _TEXT}),
    ),
]

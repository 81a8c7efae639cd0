"""Typed requests between agents, and their conversion to and from JSON values by their type annotations."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, Generic, TypeVar, cast, get_args, get_origin, get_type_hints

from orchestrator.node.link import wire

Result = TypeVar("Result")
RequestType = TypeVar("RequestType", bound="Request[Any]")

_PLAIN = (str, int, float, NoneType)


class Request(Generic[Result]):
    """Something that the leader asks of a node. A subclass is a frozen dataclass, and names the type of its result."""

    def to_message(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, "fields": pack(self)}

    @classmethod
    def from_message(cls: type[RequestType], message: Mapping[str, Any]) -> RequestType:
        """Rebuild a request of one of this class's direct subclasses. Raises ProtocolError."""
        with wire.decoding():
            kinds: dict[str, Any] = {subclass.__name__: subclass for subclass in cls.__subclasses__()}
            return cast(RequestType, _unpacker(kinds[message["kind"]])(message["fields"]))

    def unpack_result(self, packed: Any) -> Result:
        """Rebuild this request's result from what `pack` made of it. Raises ProtocolError."""
        (result_type,) = get_args(vars(type(self))["__orig_bases__"][0])
        with wire.decoding():
            return cast(Result, _unpacker(result_type)(packed))


def pack(value: Any) -> Any:
    """Convert a value for JSON. Fields that have their default are left out, as a message may list many files."""
    kind: Any = type(value)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list):
        return value[:] if set(map(type, value)) <= {str} else [pack(item) for item in value]
    if isinstance(value, dict):
        return {key: pack(item) for key, item in value.items()}
    if hasattr(value, "to_dict"):
        return value.to_dict()
    defaults = _defaults(kind)
    return {
        name: item if isinstance(item, _PLAIN) else pack(item)
        for name, item in vars(value).items()
        if item != defaults[name]
    }


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(kind)}


@functools.cache
def _unpacker(kind: Any) -> Callable[[Any], Any]:
    """Return the function that undoes `pack` for one type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is UnionType:
        (present,) = (_unpacker(argument) for argument in arguments if argument is not NoneType)
        return lambda value: None if value is None else present(value)
    if origin is list:
        unpack_item = _unpacker(arguments[0])
        return lambda value: [unpack_item(item) for item in _checked(list, value)]
    if origin is dict:
        unpack_item = _unpacker(arguments[1])
        return lambda value: {key: unpack_item(item) for key, item in value.items()}
    if hasattr(kind, "from_dict"):
        return cast(Callable[[Any], Any], kind.from_dict)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        fields = {name: _unpacker(hint) for name, hint in get_type_hints(kind).items()}
        return lambda value: kind(**{name: fields[name](item) for name, item in value.items()})
    return functools.partial(_checked, int | float if kind is float else kind)


def _checked(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} where {kind} was expected")
    return value

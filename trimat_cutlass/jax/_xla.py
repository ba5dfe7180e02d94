"""What a handler needs of XLA's FFI, after jaxlib's xla/ffi/api/c_api.h. Its structs only grow at the end."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

VERSION = 0, 3
_METADATA_EXTENSION = 1
CANCELLED, INTERNAL = 1, 13
COMMAND_BUFFER_COMPATIBLE = 1

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)  # from a CallFrame to an error or null
_Function = ctypes.PYFUNCTYPE(c_void_p, c_void_p)


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(name: str, /, **fields: Any) -> Any:
    return _struct(name, struct_size=c_size_t, extension=c_void_p, **fields)


Version = _extensible("Version", major_version=c_int, minor_version=c_int)
Metadata = _struct("Metadata", struct_size=c_size_t, api_version=Version, traits=c_uint32)
MetadataExtension = _struct(
    "MetadataExtension", struct_size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(Metadata)
)
Api = _extensible(
    "Api",
    api_version=Version,
    internal_api=c_void_p,
    create_error=_Function,
    before_stream=c_void_p * 3,
    get_stream=_Function,
    before_device=c_void_p * 12,
    get_device=_Function,
)
Buffer = _extensible("Buffer", dtype=c_int, data=c_void_p)
ByteSpan = _struct("ByteSpan", ptr=c_void_p, len=c_size_t)
Buffers = _extensible("Buffers", size=c_int64, types=c_void_p, items=POINTER(POINTER(Buffer)))
Attributes = _extensible(
    "Attributes", size=c_int64, types=c_void_p, names=c_void_p, attrs=POINTER(POINTER(ByteSpan))
)
CallFrame = _extensible(
    "CallFrame", api=POINTER(Api), ctx=c_void_p, stage=c_int, args=Buffers, rets=Buffers, attrs=Attributes
)
ErrorArguments = _extensible("ErrorArguments", message=c_char_p, errc=c_int)
StreamArguments = _extensible("StreamArguments", ctx=c_void_p, stream=c_void_p)
DeviceArguments = _extensible("DeviceArguments", ctx=c_void_p, device_ordinal=c_int)


class XlaError(Exception):
    """An error that XLA has made, and that a handler returns as it is."""


def answer_query(frame: Any, traits: int) -> bool:
    """Whether XLA only asks about the handler, as it does when that is registered."""
    extension = frame.extension and MetadataExtension.from_address(frame.extension)
    if not extension or extension.type != _METADATA_EXTENSION:
        return False
    metadata = extension.metadata[0]
    metadata.api_version, metadata.traits = Version(ctypes.sizeof(Version), None, *VERSION), traits
    return True


def addresses(buffers: Any) -> list[int]:
    return [buffer[0].data for buffer in buffers.items[: buffers.size]]


def only_attribute(frame: Any) -> bytes:
    span = frame.attrs.attrs[0][0]
    return ctypes.string_at(span.ptr, span.len)


def device_of(frame: Any) -> int:
    return _ask(frame.api[0].get_device, DeviceArguments, frame).device_ordinal


def stream_of(frame: Any) -> int:
    return _ask(frame.api[0].get_stream, StreamArguments, frame).stream or 0


def _ask(function: Any, kind: Any, frame: Any) -> Any:
    arguments = kind(ctypes.sizeof(kind), None, frame.ctx)
    if error := function(ctypes.byref(arguments)):
        raise XlaError(error)
    return arguments


def new_error(api: Any, message: str, code: int) -> int:
    text = message.encode(errors="replace")
    return api.create_error(ctypes.byref(ErrorArguments(ctypes.sizeof(ErrorArguments), None, text, code)))

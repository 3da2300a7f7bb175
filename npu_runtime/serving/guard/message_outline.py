"""Follows the top-level fields of a protobuf request as it arrives, and skips its tensors."""

from http import HTTPStatus

from npu_runtime.serving.guard.limits import RefusedError

# Triton makes an object of each, on the one thread that serves all streams.
MOST_FIELDS = 4096
_MOST_KEPT_BYTES = 64 << 10

# In ModelInferRequest. ModelReadyRequest names its model in the same field.
_MODEL_NAME = 1
_OUTPUTS = 6

_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class MessageOutline:
    def __init__(self) -> None:
        self.model = ""
        self.asks_for_classes = False
        self._fields = 0
        self._open_header = b""
        self._field = 0
        self._missing_bytes = 0
        # The value so far, if the field is one that matters.
        self._kept: bytes | None = None

    def feed(self, piece: bytes) -> None:
        data = self._open_header + piece
        self._open_header = b""
        offset = 0
        while offset < len(data):
            if not self._missing_bytes:
                try:
                    offset = self._begin_field(data, offset)
                except IndexError:
                    self._open_header = data[offset:]
                    return
            end = min(offset + self._missing_bytes, len(data))
            self._missing_bytes -= end - offset
            if self._kept is not None:
                self._kept += data[offset:end]
                if not self._missing_bytes:
                    self._read_value(self._kept)
            offset = end

    def _begin_field(self, data: bytes, offset: int) -> int:
        """Returns where the value begins. Raises IndexError if the data ends before that."""
        tag, offset = _read_varint(data, offset)
        wire_type = tag & 7
        if wire_type in (_VARINT, _LENGTH_DELIMITED):
            number, offset = _read_varint(data, offset)
            self._missing_bytes = number if wire_type == _LENGTH_DELIMITED else 0
        elif wire_type in _FIXED_BYTES:
            self._missing_bytes = _FIXED_BYTES[wire_type]
        else:
            raise RefusedError(HTTPStatus.BAD_REQUEST, "the request is not a valid protobuf message")
        # Protobuf keeps only 32 bits of a tag.
        self._field = (tag & 0xFFFF_FFFF) >> 3
        is_kept = wire_type == _LENGTH_DELIMITED and self._field in (_MODEL_NAME, _OUTPUTS)
        self._kept = b"" if is_kept else None
        self._fields += 1
        if self._fields > MOST_FIELDS or (is_kept and self._missing_bytes > _MOST_KEPT_BYTES):
            raise RefusedError(
                HTTPStatus.BAD_REQUEST,
                f"the request passes the limit of {MOST_FIELDS} tensors and parameters, "
                f"or of {_MOST_KEPT_BYTES} bytes for a model's name or a requested output",
            )
        return offset

    def _read_value(self, value: bytes) -> None:
        if self._field == _MODEL_NAME:
            # Triton reads the name as a C string.
            self.model = value.partition(b"\0")[0].decode(errors="replace")
        elif b"\x0eclassification" in value or b"\0classification" in value:
            # The key of a parameter follows its length, whose last byte is 0 if it is padded.
            self.asks_for_classes = True


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    number = 0
    for index in range(_LONGEST_VARINT):
        byte = data[offset + index]
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, offset + index + 1
    raise RefusedError(HTTPStatus.BAD_REQUEST, "the request is not a valid protobuf message")

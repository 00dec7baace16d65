"""The one request that Keylane makes of a Kafka controller, which librdkafka cannot talk to."""

import socket
import struct

from keylane.local.ports import LOOPBACK

# UnregisterBroker, version 0: its key and version, a correlation id, no client id, and the broker.
_REQUEST = struct.Struct(">hhihxix")
_UNREGISTER_BROKER = 64
_ERROR_CODE = struct.Struct(">13xh")  # after the size, the correlation id and the throttle time
_DONE = (0, 102)  # no error, or BROKER_ID_NOT_REGISTERED


def unregister(port: int, broker: int) -> bool:
    """Whether the controller has now stored that this broker is gone."""
    request = _REQUEST.pack(_UNREGISTER_BROKER, 0, 1, -1, broker)
    try:
        with socket.create_connection((LOOPBACK, port), timeout=5) as connection:
            connection.sendall(len(request).to_bytes(4) + request)
            [code] = _ERROR_CODE.unpack(connection.recv(_ERROR_CODE.size, socket.MSG_WAITALL))
    except (OSError, struct.error):  # it is still starting
        return False
    return code in _DONE

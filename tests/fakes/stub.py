"""The process of a stand-in program. It hands its call to the test, and does as it is told.

It imports only built-in modules, since a test may start dozens of these.
"""

import _signal
import _socket
import marshal
import os
import sys

connection = _socket.socket(_socket.AF_UNIX)
connection.connect(os.path.join(os.path.dirname(sys.argv[0]), ".calls"))
_signal.signal(_signal.SIGTERM, lambda number, frame: connection.sendall(marshal.dumps(number)))
connection.sendall(marshal.dumps((os.getpid(), sys.argv, dict(os.environ))))
with open(connection.fileno(), "rb") as orders:
    while orders.peek(1):
        order, value = marshal.load(orders)
        if order == "exit":
            os._exit(value)
        elif order == "read":
            connection.sendall(marshal.dumps(sys.stdin.read()))
        else:
            os.write(order, value.encode())
os._exit(1)  # The test is over.

"""Records and stops each use of the network. Python runs this first, if it is on PYTHONPATH."""

import os
import socket
import sys
from pathlib import Path

_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def _audit(event, arguments):
    sends = event in ("socket.connect", "socket.sendto", "socket.sendmsg")
    if event in _LOOKUPS or (sends and arguments[0].family in (socket.AF_INET, socket.AF_INET6)):
        address = arguments[1][0] if sends else arguments[0]
        if address not in ("127.0.0.1", "::1"):
            with Path(os.environ["NETWORK_RECORD"]).open("a") as record:
                print(address, file=record)
            raise OSError("This test has no network.")


sys.addaudithook(_audit)

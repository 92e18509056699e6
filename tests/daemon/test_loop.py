import subprocess
import sys

# In a process of its own, as libuv starts its pool only once.
CONNECT = """
import os, socket
from trtllmd.daemon.loop import Loop
with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
    client.setblocking(False)
    loop = Loop()
    loop.run_until_complete(loop.sock_connect(client, server.getsockname()))
    print(client.getpeername() == server.getsockname(), len(os.listdir("/proc/self/task")))
"""


def test_a_probe_connects_without_a_thread():
    assert subprocess.check_output([sys.executable, "-c", CONNECT], text=True) == "True 1\n"

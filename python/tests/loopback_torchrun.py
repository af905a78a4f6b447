"""torchrun with its store on 127.0.0.1 alone. By itself it listens on every interface."""

import socket
import sys

from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
address, port = listener.getsockname()
# torchrun's own store is multi-tenant too, so it joins this server instead of opening another.
store = TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--master-addr", address, "--master-port", str(port), *sys.argv[1:]])

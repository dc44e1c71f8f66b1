"""The node agent behind `meshgate run` and `meshgate sidecar`.

    coordinator <--one stream-- node.py <-- relay.py <-- server.py <--Unix socket-- local ranks

`launcher.py` drives these for processes that it starts, and `sidecar.py` for those that something
else starts. `assignment.py` is what either tells a process.
"""

"""The agent: the process that runs torch elastic on a node.

    front (node.py) --socket--> agent (main.py) --elastic.py--> ranks (rank.py, ranks.py)

Every node's agent is a `Member`: it posts its state and follows orders. Node 0's also has the
`Coordinator`, which turns all states into those orders: start, halt, and the verdict on an attempt.
Both travel through a store (link.py), so no shared file system is needed, and a job on one node
takes the same path without the store.
"""

"""Start, watch and stop one node's ranks, and say why a job has failed.

    front.py  --control.py-->  agent_process.py, agent.py  --reports.py-->  in_rank/

The front process is the `mylaunch` command. It starts the agent, and each of the two cleans up if
the other is killed. The agent starts the ranks and hears from each how it is doing.

The agents of a job meet in `rendezvous`. Each sends its state to node 0 with its `heartbeat`, where
the `coordinator` turns all states into orders: start, halt, and the verdict on an attempt. That
needs no shared file system, and a job on one node takes the same path without the network.

torch elastic is not used. It orders the nodes itself, decides node by node, stops the other ranks
before the cause is known, and restarts after a config error too. Ranks get the variables it sets.
"""

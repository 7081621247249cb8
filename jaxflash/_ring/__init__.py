"""Ring attention (Liu et al., 2023) over a sequence whose shards lie on the devices of one mesh axis.

Queries stay where they are, and each device's keys and values visit the others in turn.

| File | Job |
|---|---|
| `route.py` | on the host: which steps there are, and which kernel calls each device makes in them |
| `steps.py` | what one device computes in one step |
| `order.py` | what keeps XLA to the order of the steps |
| `loop.py` | the loops over the steps, and the transfers |
"""

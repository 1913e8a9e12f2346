"""A reader's side of the swarm: one loop that moves chunks, and two policies that say whom to ask for which.

`transfer.py` has the loop. `rarest_first.py` fills a whole payload from seeds and relays, by the pure `schedule.py`.
`shared_reading.py` fills a checkpoint front to back, taking turns with other readers by the pure `turns.py`.
"""
